// The parts that are open in the playground, each in an editor whose text replaces the book's.

import * as answers from "./answers.js";
import { button, element } from "./dom.js";
import { Draft } from "./draft.js";
import { Editor } from "./editor.js";

export class Parts {
  // `sources` has each part's text, by its name.
  constructor(sources, panel) {
    Object.assign(this, { sources: new Map(Object.entries(sources)), panel, opened: new Map() });
    this.menu = element("select", { ariaLabel: "Part" });
    const open = button("Open the part", () => this.add(this.menu.value).goTo(1));
    this.editors = element("div");
    const chooser = element("div", { className: "mb-buttons" }, this.menu, open);
    this.element = element("div", { className: "mb-parts" }, this.editors, chooser);
  }

  // Opens those that have a saved text under this id, or one in `starts`, which is a link's.
  open(id, starts = {}) {
    Object.assign(this, { id, starts: new Map(Object.entries(starts)) });
    this.opened.clear();
    this.editors.replaceChildren();
    for (const name of new Set([...this.starts.keys(), ...this.sources.keys()])) {
      if (this.starts.has(name) || answers.read(`${id}/${name}`).text !== null) this.add(name);
    }
    this.list();
  }

  add(name) {
    if (this.opened.has(name)) return this.opened.get(name).editor;
    const editor = new Editor({
      label: `The source of ${name}`,
      describedBy: this.panel.keys.id,
      onChange: () => (draft.save(), this.panel.edited()),
      onRun: () => this.panel.run(),
    });
    const draft = new Draft(editor);
    draft.open(`${this.id}/${name}`, this.starts.get(name) ?? this.sources.get(name));
    const close = button("Close", () => (this.close(name), this.menu.focus()));
    close.ariaLabel = `Close ${name}`;
    const bar = element("div", { className: "mb-buttons" }, element("code", {}, name), close);
    const box = element("div", {}, bar, editor.element, draft.warning, draft.others);
    this.editors.append(box);
    this.opened.set(name, { editor, draft, box });
    this.list();
    return editor;
  }

  // The book's part is used again. The reader's text is among its other versions.
  close(name) {
    const { draft, box } = this.opened.get(name);
    draft.switchTo(draft.start);
    box.remove();
    this.opened.delete(name);
    this.panel.edited();
  }

  reset() {
    [...this.opened.keys()].forEach((name) => this.close(name));
    this.open(this.id, Object.fromEntries(this.starts));
  }

  get texts() {
    return Object.fromEntries([...this.opened].map(([name, { editor }]) => [name, editor.text]));
  }

  // Those that the open texts name come first.
  list() {
    const words = new Set([this.panel.editor.text, ...Object.values(this.texts)].join().match(/\w+/g));
    const names = [...this.sources.keys()].sort((a, b) => a.localeCompare(b));
    const group = (label, named) => {
      const members = names.filter((name) => words.has(name.split(".").at(-1)) === named);
      return element("optgroup", { label }, ...members.map((name) => element("option", {}, name)));
    };
    const chosen = this.menu.value;
    this.menu.replaceChildren(group("Named above", true), group("Others", false));
    if (this.opened.has(chosen)) this.menu.value = chosen;
  }
}
