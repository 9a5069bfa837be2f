// The playground's pictures of a run, each with a slider over its frames.

import { button, element } from "./dom.js";

const addressOf = (svg) => `data:image/svg+xml,${encodeURIComponent(svg)}`;

// The frames are shown as images, in which no script or link can work.
export function drawing({ title, note, text, step, start, frames }) {
  const section = element("section", { className: "mb-drawing" }, element("h2", {}, title));
  if (note) section.append(element("p", {}, note));
  if (text) section.append(element("pre", { tabIndex: 0 }, text));
  if (!frames) return section;
  const image = element("img", { className: "dark-light" });
  const narrow = element("source", { media: "(max-width: 680px)" });
  const caption = element("figcaption", { ariaLive: "polite" });
  const slider = element("input", { type: "range", max: frames.length - 1, ariaLabel: step });
  const show = (index) => {
    slider.value = index;
    const frame = frames[slider.value];
    image.src = addressOf(frame.layouts[0]);
    narrow.srcset = addressOf(frame.layouts.at(-1));
    image.alt = frame.alt;
    caption.textContent = frame.caption;
  };
  slider.oninput = () => show(slider.value);
  const move = (name, by) => button(name, () => show(slider.valueAsNumber + by));
  const controls = element("div", { className: "mb-buttons" });
  controls.append(move("Back", -1), move("Next", 1), slider);
  const picture = element("div", { className: "mb-picture" }, element("picture", {}, narrow, image));
  section.append(controls, element("figure", { className: "mb-figure" }, picture, caption));
  show(start);
  return section;
}
