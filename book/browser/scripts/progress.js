// What the reader has solved, and the buttons that export and import the answers.

import * as answers from "./answers.js";
import { button, dataOf, element } from "./dom.js";

const LARGEST_FILE = 20e6; // several times what a browser will store
const counted = (count) => `${count} answer${count === 1 ? "" : "s"}`;

function exportAnswers() {
  const { answers: all, newer } = answers.readAll();
  const href = URL.createObjectURL(new Blob([answers.exported(all)], { type: "application/json" }));
  element("a", { href, download: "tensor-cores-answers.json" }).click();
  dispatchEvent(new Event("mb-exported"));
  const rest = newer ? ` Left out: ${counted(newer)} that a newer edition saved.` : "";
  return `Exported ${counted(all.size)}.${rest}`;
}

// By id, for what this page has or lists. Any other goes by its id, which names its chapter.
export const titles = new Map();
const titleOf = (id) => (titles.has(id) ? `${titles.get(id)} (${id})` : id);

async function importAnswers(file) {
  if (file.size > LARGEST_FILE) throw new Error("this file is too large to be one of answers");
  const { count, differing } = answers.importFile(await file.text());
  const rest =
    ` Where yours differ (${differing.length}), the file's are under “Your other versions”: ` +
    `${differing.map(titleOf).join("; ")}.`;
  return `Imported ${counted(count)}.${differing.length ? rest : ""}`;
}

// Shown beside the reader's work, from when it changes until it is exported.
export class ExportOffer {
  constructor() {
    const words = "This browser may clear your saved work: Safari does after a week away.";
    this.element = element("div", { className: "mb-buttons mb-offer", hidden: true }, words);
    this.element.append(button("Export now", exportAnswers));
    addEventListener("mb-exported", () => this.show(false));
  }

  show(shown) {
    this.element.hidden = !shown;
  }
}

export function transferButtons() {
  const message = element("p", { className: "mb-message", ariaLive: "polite" });
  const report = async (verb, action) => {
    try {
      message.textContent = await action();
    } catch (error) {
      message.textContent = `Nothing was ${verb}: ${answers.explain(error)}.`;
    }
  };
  const picker = element("input", { type: "file", accept: ".json", hidden: true });
  picker.onchange = async () => {
    if (picker.files.length) await report("imported", () => importAnswers(picker.files[0]));
    picker.value = ""; // or the same file could not be picked again
  };
  const buttons = element("div", { className: "mb-buttons" }, picker);
  buttons.append(button("Export answers", () => report("exported", exportAnswers)));
  buttons.append(button("Import answers", () => picker.click()));
  return element("div", { className: "mb-transfer" }, buttons, message);
}

function listing(chapters, saved) {
  const isSolved = ({ id }) => saved.get(id)?.solved;
  const item = (exercise) => {
    const state = isSolved(exercise) ? " ✓ Solved" : isChanged(exercise) ? " Begun" : "";
    const mark = element("span", { className: isSolved(exercise) ? "mb-solved" : "" }, state);
    const others = saved.get(exercise.id)?.others.length;
    const more = others ? ` (and ${others} other version${others === 1 ? "" : "s"})` : "";
    return element("li", {}, element("a", { href: exercise.href }, exercise.title), mark, more);
  };
  const isChanged = ({ id }) => typeof saved.get(id)?.text === "string";
  const hasWork = ([, { text, others }]) => text !== null || others.length;
  const all = chapters.flatMap(({ exercises }) => exercises);
  const strays = [...saved].filter(([id]) => !titles.has(id) && !id.startsWith("playground/"));
  const linked = [...saved].filter(([id]) => id.startsWith("playground/link-")).filter(hasWork);
  const texts = ({ text, others }) => [text, ...others].filter(Boolean).map((x) => element("pre", {}, x));
  return [
    element("p", {}, `You have solved ${all.filter(isSolved).length} of ${all.length} exercises.`),
    ...chapters.flatMap(({ title, exercises, cells }) => {
      const items = [...exercises, ...cells.filter(isChanged)].map(item);
      return items.length ? [element("h2", {}, title), element("ul", {}, ...items)] : [];
    }),
    ...linked.flatMap(([id, x]) => [element("h2", {}, `Changed from a link: ${id}`), ...texts(x)]),
    ...strays.flatMap(([id, x]) => [element("h2", {}, `Not in this edition: ${id}`), ...texts(x)]),
  ];
}

export function setUpProgress(root) {
  const chapters = dataOf(root);
  const list = element("div");
  for (const { exercises, cells } of chapters) {
    for (const { id, title } of [...exercises, ...cells]) titles.set(id, title);
  }
  function refresh() {
    try {
      list.replaceChildren(...listing(chapters, answers.readAll().answers));
    } catch (error) {
      list.textContent = `There is no progress to show: ${answers.explain(error)}.`;
    }
  }
  root.replaceChildren(transferButtons(), list);
  answers.watch(refresh);
  refresh();
}
