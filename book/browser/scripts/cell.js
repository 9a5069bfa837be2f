// Makes a chapter's ordinary cells editable. Each looks like a listing until it is touched.

import { button, dataOf, element } from "./dom.js";
import { Panel } from "./panel.js";

// A cell that is timed runs for no other, unless the reader has made something else of it.
function asAbove({ root, panel }) {
  const { start, timing, obstacle } = dataOf(root);
  const text = panel?.editor.text ?? start;
  return { text, runs: !obstacle && !(timing && text === start) };
}

class CellPanel extends Panel {
  constructor(root, label, above) {
    super({ label, request: (text) => ({ task: "cell", above: above.map(asAbove), text }) });
    Object.assign(this, { root, above });
    this.recorded = root.querySelector(":scope > :is(.cell_output, details.hide)");
    const copy = button("Copy", async () => {
      await navigator.clipboard.writeText(this.editor.text);
      copy.textContent = "Copied";
      setTimeout(() => (copy.textContent = "Copy"), 2000);
    });
    [copy.className, this.resetButton.className] = ["mb-copy", "mb-reset"];
    if (navigator.clipboard) this.resetButton.after(copy);
    addEventListener("mb-imported", () => this.draft.text !== null && this.edited());
  }

  // The book's output is shown until there is one of the reader's.
  say(state, ...words) {
    const isBooks = state === "note" && !this.outputs.hasChildNodes();
    this.showing = (isBooks && this.recorded) || this.outputs;
    super.say(state, ...words);
    this.root.classList.toggle("mb-touched", !isBooks || words.some(Boolean));
  }

  edited() {
    if (this.status.dataset.state !== "note" || this.outputs.hasChildNodes()) return super.edited();
    const words = this.recorded ? "This output is for the book's text." : "";
    this.say("note", this.draft.text !== null && `${words} Run to see what yours gives.`.trim());
  }

  // The Reset button goes away, and must not take the focus with it.
  reset() {
    this.runButton.focus();
    super.reset();
  }

  // What keeps Python from starting is said only on Run.
  clear() {
    super.clear("");
    this.edited();
  }

  // A diagnosis calls every cell "cell", so the line that it quotes tells which.
  editorOf(name, number, quoted) {
    if (name !== "cell") return null;
    const editors = [this, ...this.above.map(({ panel }) => panel).reverse()].map((x) => x?.editor);
    const code = (editor) => editor?.text.split("\n")[number - 1]?.split("  #")[0].trim();
    return editors.find((x) => code(x) && quoted.includes(code(x).slice(0, 24))) ?? null;
  }

  remarks({ above = {}, passed, text }) {
    const remarks = Object.entries(above).flatMap(([place, problem]) => {
      const { root, panel } = this.above[place];
      const onclick = (event) => {
        event.preventDefault();
        if (panel) panel.editor.goTo(1);
        else root.scrollIntoView();
      };
      const link = element("a", { href: "#", onclick }, "A cell above");
      return ["\n", link, `, which this one uses, ${problem}.`];
    });
    const isSilent = passed === null && !text && !this.outputs.hasChildNodes();
    return isSilent && !remarks.length ? ["Ran, with no output."] : remarks.slice(text ? 0 : 1);
  }
}

// `above` has each earlier code cell, exercises too: its `root`, and its `panel` if it has one.
export function setUpCell(root, above) {
  const { id, title, start } = dataOf(root);
  const panel = new CellPanel(root, title, above);
  const frame = root.querySelector(".cell_input");
  frame.replaceChildren(panel.editor.element, panel.buttons);
  root.append(panel.element);
  panel.open(id, start);
  return panel;
}
