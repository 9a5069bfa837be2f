// Turns an exercise's listing into an editor.

import * as answers from "./answers.js";
import { dataOf, element } from "./dom.js";
import { Panel } from "./panel.js";
import { titles } from "./progress.js";

export function setUpExercise(root) {
  const { id, name, title, imports, start, obstacle } = dataOf(root);
  const panel = new Panel({
    label: `Your code for ${title}`,
    obstacle,
    offersExport: true,
    request: (text) => ({ task: "exercise", name, imports, text }),
    onEdit: () => refresh(),
    onReply(reply) {
      if (reply?.passed) panel.draft.markSolved();
      refresh();
    },
  });
  const solved = element("span", { className: "mb-solved" }, "✓ Solved");
  const recorded = root.querySelector(".cell_output"); // what the starting point gives

  function refresh() {
    solved.hidden = !answers.read(id).solved;
    const verdictComing = panel.status.dataset.state !== "note" || panel.outputs.hasChildNodes();
    if (recorded) recorded.hidden = verdictComing || panel.draft.text !== null;
  }

  panel.buttons.lastChild.before(solved);
  root.querySelector(".cell_input").replaceWith(panel.element);
  titles.set(id, title);
  panel.open(id, start);
  answers.watch(refresh);
  return panel;
}
