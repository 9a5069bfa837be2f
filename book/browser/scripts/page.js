// The script of every page that has a cell, the playground or the list of progress.

import { setUpCell } from "./cell.js";
import { setUpExercise } from "./exercise.js";
import { setUpPlayground } from "./playground.js";
import { setUpProgress, transferButtons } from "./progress.js";

for (const chapter of document.querySelectorAll("article")) {
  const cells = [];
  for (const root of chapter.querySelectorAll(".mb-cell, .mb-exercise, .mb-listing-only")) {
    const cell = { root };
    if (root.matches(".mb-cell")) cell.panel = setUpCell(root, [...cells]);
    if (root.matches(".mb-exercise")) cell.panel = setUpExercise(root);
    cells.push(cell);
  }
}
document.querySelectorAll(".mb-playground").forEach(setUpPlayground);
document.querySelectorAll(".mb-all-progress").forEach(setUpProgress);
if (document.querySelector(".mb-panel")) {
  document.querySelector("article.bd-article").append(transferButtons());
}
