// An editor with Run, Stop and Reset, and the output below: for exercises, cells and the playground.

import { button, element } from "./dom.js";
import { Draft } from "./draft.js";
import { Editor } from "./editor.js";
import { addOutput, outputArea } from "./outputs.js";
import * as runner from "./runner.js";

const KEYS = "Shift+Enter runs. Esc, then Tab, leaves the editor.";
const CHANGED = "The text has changed since this ran.";
const PATIENCE_MS = 20_000;
const A_LINE = /(?<![\w.])([\w.]+):(\d+)(?=(.*))/g;
const megabytes = (bytes) => (bytes / 1e6).toFixed(1);

let panels = 0;

export class Panel {
  // `request` makes the worker's request from the text. `onReply` is given null as a run starts.
  constructor({ label, request, onReply = () => {}, onEdit = () => {}, obstacle, offersExport }) {
    Object.assign(this, { request, onReply, job: null, marked: new Set() });
    this.obstacle = obstacle ?? runner.obstacle();
    this.keys = element("span", { className: "mb-keys", id: `mb-keys-${panels++}` }, KEYS);
    this.editor = new Editor({
      label,
      describedBy: this.keys.id,
      onChange: () => (this.draft.save(), this.edited(), onEdit()),
      onRun: () => this.run(),
    });
    this.draft = new Draft(this.editor, offersExport);
    this.runButton = button("Run", () => this.run());
    this.runButton.className = "mb-primary";
    this.stopButton = button("Stop", () => this.stop("Stopped."));
    this.resetButton = button("Reset", () => this.reset());
    this.buttons = element("div", { className: "mb-buttons" });
    this.buttons.append(this.runButton, this.stopButton, this.resetButton, this.keys);
    this.bar = element("progress", { ariaLabel: "Progress" });
    this.barText = element("span");
    this.progress = element("div", { className: "mb-progress" }, this.bar, this.barText);
    this.outputs = this.showing = outputArea();
    this.status = element("div", { className: "mb-status" });
    this.status.setAttribute("role", "status");
    this.element = element("div", { className: "mb-panel" }, this.editor.element, this.buttons);
    this.element.append(this.progress, this.status);
    this.element.append(this.draft.warning, this.draft.offer?.element ?? "", this.draft.others);
  }

  open(id, start) {
    this.draft.open(id, start);
    this.clear();
  }

  reset() {
    this.draft.switchTo(this.draft.start);
    this.clear();
  }

  clear(words = this.obstacle) {
    this.outputs.replaceChildren();
    this.stop(words);
    for (const editor of this.marked) editor.mark([]);
    this.onReply(null);
  }

  // A diagnosis stays while it is being mended. Praise is for the text that earned it.
  edited() {
    if (this.job) this.job.isStale = true;
    else if (this.status.dataset.state === "done") this.say("note", CHANGED);
    else if (this.status.dataset.state === "right") {
      this.outputs.replaceChildren(); // which may have a printed verdict
      this.say("note", CHANGED);
    }
  }

  stop(words) {
    if (this.job) runner.cancel(this.job);
    this.job = null;
    clearTimeout(this.timer);
    if (document.activeElement === this.stopButton) this.runButton.focus();
    this.stopButton.disabled = this.progress.hidden = true;
    if (words !== undefined) this.say("note", words);
  }

  // The status has the output, and these words on it.
  say(state, ...words) {
    const { status, showing } = this;
    status.dataset.state = state;
    status.ariaBusy = state === "busy";
    // An output that stays is not moved, which would take the focus from its sliders.
    for (const child of [...status.children]) if (child !== showing) child.remove();
    if (!status.firstChild) status.append(showing);
    if (!words.some(Boolean)) return;
    const line = element("div", { className: "mb-verdict-line" }, ...words.filter(Boolean));
    if (state === "note") status.prepend(line);
    else status.append(line);
  }

  busy(words) {
    this.say("busy", words);
    this.bar.removeAttribute("value");
    this.barText.textContent = "";
  }

  run() {
    this.clear();
    if (this.obstacle) return this.say("note", this.obstacle);
    const running = (words) => {
      this.busy(words);
      clearTimeout(this.timer);
      const hint = () => this.busy(`${words} If a loop never ends, press Stop.`);
      this.timer = setTimeout(hint, PATIENCE_MS);
    };
    this.stopButton.disabled = this.progress.hidden = false;
    const job = {
      request: this.request(this.editor.text),
      queued: () => this.busy("Waiting for another run on this page to end, or be stopped."),
      loading: () => this.busy("Loading Python into this page…"),
      progress: (received, total) => {
        this.bar.value = received / total;
        this.barText.textContent = `${megabytes(received)} of ${megabytes(total)} MB`;
        if (received === total) this.busy("Starting Python…");
      },
      started: () => running("Running…"),
      above: () => running("First running the cells above that this one uses…"),
      output: (output) => addOutput(this.outputs, output),
      ended: (reply) => this.show(reply, job.isStale),
    };
    runner.submit((this.job = job));
  }

  // The editor that has the line which a diagnosis calls `name:number`, and goes on to quote.
  editorOf(name, number, quoted) {
    return name === "cell" ? this.editor : null;
  }

  // Each line that is in an editor becomes a link to it, and is added to `found`.
  linked(words, found = []) {
    const pieces = [];
    let done = 0;
    for (const { 0: whole, 1: name, 2: digits, 3: quoted, index } of words.matchAll(A_LINE)) {
      const [number, editor] = [Number(digits), this.editorOf(name, Number(digits), quoted)];
      if (!editor) continue;
      const onclick = (event) => (event.preventDefault(), editor.goTo(number));
      pieces.push(words.slice(done, index), element("a", { href: "#", onclick }, whole));
      found.push({ editor, number });
      done = index + whole.length;
    }
    return [...pieces, words.slice(done)];
  }

  // What else there is to say of a reply.
  remarks(reply) {
    return [];
  }

  // As in a notebook, an exercise's fix is folded, since finding it is the exercise.
  show(reply, isStale) {
    this.stop();
    const summary = element("summary", {}, "Show the fix");
    const fix = reply.fix && element("details", {}, summary, ...this.linked(reply.fix));
    const state = reply.passed ? "right" : reply.passed === null ? "done" : "wrong";
    const found = [];
    this.say(state, ...this.linked(reply.text, found), fix, ...this.remarks(reply));
    this.marked = new Set(isStale ? [] : found.map(({ editor }) => editor));
    for (const editor of this.marked) {
      editor.mark(found.filter((x) => x.editor === editor).map(({ number }) => number));
    }
    this.onReply(reply);
    if (isStale) this.edited();
  }
}
