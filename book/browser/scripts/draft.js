// Keeps an editor's text in storage, and offers the other versions of it that are there.

import * as answers from "./answers.js";
import { button, element } from "./dom.js";
import { ExportOffer } from "./progress.js";

export class Draft {
  constructor(editor, offersExport) {
    this.editor = editor;
    this.offer = offersExport ? new ExportOffer() : null;
    this.warning = element("p", { className: "mb-warning", role: "alert" });
    this.others = element("details", { className: "mb-others", hidden: true });
    addEventListener("mb-imported", () => this.text === null && this.open(this.id, this.start));
    answers.watch(() => this.show());
  }

  // The text as it is stored: null for the starting point.
  get text() {
    return this.editor.text === this.start ? null : this.editor.text;
  }

  open(id, start) {
    // `seen` is the text that this tab last read or wrote.
    Object.assign(this, { id, start, seen: answers.read(id).text });
    this.editor.open(this.seen ?? start);
    this.show();
  }

  save() {
    const seen = this.seen;
    this.seen = this.text;
    this.change(({ text, others }) => ({
      text: this.text,
      others: text === seen ? others : [...others, text], // another tab wrote that
    }));
  }

  // Puts `text` in the editor. What was there is first made one of the other versions.
  switchTo(text) {
    if (text === this.editor.text) return;
    this.change(({ others }) => ({ others: [...others, this.text] }));
    this.editor.replace(text);
    this.change(({ others }) => ({ others: others.filter((x) => x !== text) }));
  }

  markSolved() {
    this.change(() => ({ solved: true }));
    dispatchEvent(new Event("mb-solved"));
  }

  change(change) {
    answers.update(this.id, change);
    answers.askToKeep().then((kept) => this.offer?.show(!kept && this.text !== null));
    this.show();
  }

  delete(text) {
    try {
      answers.deleteVersion(this.id, text);
    } catch (error) {
      return this.warn(`It was not deleted, as there could be no Undo: ${answers.explain(error)}.`);
    }
    this.show();
    this.others.querySelector(".mb-undo button").focus();
  }

  undoDelete() {
    answers.undoDelete(this.id);
    this.show();
    this.others.querySelector("summary").focus();
  }

  warn(words) {
    if (words !== this.warning.textContent) this.warning.textContent = words;
  }

  show() {
    const error = answers.trouble(this.id);
    const advice = "Before you leave, press “Export answers” at the foot of this page.";
    this.warn(error ? `Your text is not being saved: ${answers.explain(error)}. ${advice}` : "");

    const { text, others } = answers.read(this.id);
    const all = new Set([text === this.seen ? null : text, ...others]);
    const texts = [...all].filter((x) => x !== null && x !== this.text);
    const version = (other) => {
      const buttons = [button("Use this", () => (this.switchTo(other), this.editor.view.focus()))];
      if (other !== text) buttons.push(button("Delete", () => this.delete(other)));
      return [element("pre", {}, other), element("div", { className: "mb-buttons" }, ...buttons)];
    };
    const deleted = answers.deleted(this.id).length;
    const undo = element("div", { className: "mb-buttons mb-undo" });
    undo.append(`You have deleted ${deleted} in this tab.`, button("Undo", () => this.undoDelete()));
    this.others.hidden = !texts.length && !deleted;
    this.others.replaceChildren(
      element("summary", {}, `Your other versions (${texts.length})`),
      ...texts.flatMap(version),
      deleted ? undo : "",
    );
  }
}
