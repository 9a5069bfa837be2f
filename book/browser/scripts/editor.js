// A Python editor, which can mark the lines that a diagnosis names.

import * as commands from "@codemirror/commands";
import { pythonLanguage } from "@codemirror/lang-python";
import * as language from "@codemirror/language";
import { EditorState, StateEffect, StateField } from "@codemirror/state";
import { Decoration, EditorView, keymap, lineNumbers } from "@codemirror/view";
import { highlightCode, tagHighlighter, tags } from "@lezer/highlight";
import { element } from "./dom.js";

const highlighter = tagHighlighter([
  { tag: [tags.keyword, tags.bool, tags.null], class: "mb-keyword" },
  { tag: [tags.string, tags.operator], class: "mb-string" },
  { tag: tags.number, class: "mb-number" },
  { tag: tags.comment, class: "mb-comment" },
  { tag: [tags.meta, tags.function(tags.definition(tags.variableName))], class: "mb-definition" },
]);

// Python's text as nodes, in the editor's colours.
export function highlighted(code) {
  const lines = code.split("\n").map((text) => {
    const style = `--indent: ${text.match(/^ */)[0].length}ch`;
    return element("span", { className: text.trim() && "mb-line", style });
  });
  let at = 0;
  const put = (text, className) => lines[at].append(element("span", { className }, text));
  highlightCode(code, pythonLanguage.parser.parse(code), highlighter, put, () => at++);
  return lines.flatMap((line) => [line, "\n"]);
}

const setMarks = StateEffect.define();
const marks = StateField.define({
  create: () => Decoration.none,
  update: (old, change) =>
    change.effects.find((effect) => effect.is(setMarks))?.value ?? old.map(change.changes),
  provide: (field) => EditorView.decorations.from(field),
});

// A wrapped line goes on to the right of where it began, so that Python's blocks stay visible.
const hangingIndent = EditorView.decorations.compute(["doc"], ({ doc }) => {
  const ranges = [];
  for (let number = 1; number <= doc.lines; number++) {
    const { from, text } = doc.line(number);
    const style = `--mb-hang: ${text.match(/^ */)[0].length + 2}ch`;
    ranges.push(Decoration.line({ attributes: { style } }).range(from));
  }
  return Decoration.set(ranges);
});

// Tab indents. But someone who is only tabbing through the page passes on, and changes nothing.
function tabKey() {
  let editing = true;
  const unlessPassing = (command) => (view) => editing && command(view);
  return [
    EditorView.domEventObservers({
      keydown: ({ key }) => void (editing ||= key !== "Tab" && key !== "Shift"),
      mousedown: () => void (editing = true),
      blur: () => void (editing = true),
      focus: () => void (editing = lastKey !== "Tab"),
    }),
    keymap.of([
      {
        key: "Tab",
        run: unlessPassing(commands.indentMore),
        shift: unlessPassing(commands.indentLess),
      },
    ]),
  ];
}

let lastKey = null; // while it is held down
addEventListener("keydown", ({ key }) => (lastKey = key), true);
addEventListener("keyup", () => (lastKey = null), true);

export class Editor {
  constructor({ label, describedBy, onChange, onRun }) {
    const run = () => (onRun(), true);
    this.extensions = [
      pythonLanguage,
      language.syntaxHighlighting(highlighter),
      language.indentUnit.of("    "),
      language.indentOnInput(),
      language.bracketMatching(),
      commands.history(),
      lineNumbers(),
      marks,
      tabKey(),
      keymap.of([
        { key: "Shift-Enter", run },
        { key: "Mod-Enter", run },
        ...commands.defaultKeymap,
        ...commands.historyKeymap,
      ]),
      EditorView.lineWrapping,
      hangingIndent,
      EditorView.contentAttributes.of({ "aria-label": label, "aria-describedby": describedBy }),
      EditorView.updateListener.of((update) => update.docChanged && onChange()),
    ];
    this.view = new EditorView();
    this.element = this.view.dom;
  }

  get text() {
    return this.view.state.doc.toString();
  }

  // Another text, with an undo history of its own. It does not count as a change.
  open(text) {
    this.view.setState(EditorState.create({ doc: text, extensions: this.extensions }));
  }

  // A change that can be undone.
  replace(text) {
    this.view.dispatch({
      changes: { from: 0, to: this.view.state.doc.length, insert: text },
      annotations: commands.isolateHistory.of("full"),
    });
  }

  mark(numbers) {
    const { doc } = this.view.state;
    const lines = [...new Set(numbers)].filter((number) => number >= 1 && number <= doc.lines);
    const mark = Decoration.line({ class: "mb-marked" });
    const ranges = lines.map((number) => mark.range(doc.line(number).from));
    this.view.dispatch({ effects: setMarks.of(Decoration.set(ranges, true)) });
  }

  goTo(number) {
    const { doc } = this.view.state;
    const anchor = doc.line(Math.max(1, Math.min(number, doc.lines))).to;
    this.view.dispatch({ selection: { anchor }, scrollIntoView: true });
    this.view.focus();
  }
}
