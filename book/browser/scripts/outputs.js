// Shows what Python sent. Its HTML comes from whatever code ran, which may have come in a link or
// a file, so none of its scripts or handlers gets into the page.

import DOMPurify from "dompurify";
import { element } from "./dom.js";
import { highlighted } from "./editor.js";

const HTML = {
  FORBID_TAGS: ["form", "style"],
  ADD_URI_SAFE_ATTR: ["srcset"], // a figure's narrow layout is a data: address
  SANITIZE_NAMED_PROPS: true,
  RETURN_DOM_FRAGMENT: true,
};
const SVG = { USE_PROFILES: { svg: true }, RETURN_DOM_FRAGMENT: true };
const SVG_ADDRESS = "data:image/svg+xml;base64,";

const box = (kind, ...children) => element("div", { className: `output ${kind}` }, ...children);
const listing = (kind, ...text) =>
  box(kind, element("div", { className: "highlight" }, element("pre", { tabIndex: 0 }, ...text)));

const cleanSvg = (text) => DOMPurify.sanitize(text, SVG).firstElementChild;

function cleanAddress(address) {
  const bytes = Uint8Array.fromBase64(address.slice(SVG_ADDRESS.length));
  const svg = new XMLSerializer().serializeToString(cleanSvg(new TextDecoder().decode(bytes)));
  return SVG_ADDRESS + new TextEncoder().encode(svg).toBase64();
}

// The package's script puts a figure's images and frames into the page, so they are cleaned too.
function cleanFigure(figure, json) {
  for (const image of figure.querySelectorAll("img")) image.src = cleanAddress(image.src);
  for (const source of figure.querySelectorAll("source")) source.srcset = cleanAddress(source.srcset);
  if (!json) return;
  const live = JSON.parse(json);
  const all = cleanSvg(`<svg>${live.shapes.map((shape) => `<g>${shape}</g>`).join("")}</svg>`);
  live.shapes = [...all.children].map((group) => group.innerHTML);
  figure.append(element("script", { type: "application/json" }, JSON.stringify(live)));
}

function fromHtml(html) {
  const inert = new DOMParser().parseFromString(html, "text/html");
  const data = [...inert.querySelectorAll(".mb-figure")].map(
    (figure) => figure.querySelector('script[type="application/json"]')?.textContent,
  );
  const made = box("text_html", DOMPurify.sanitize(html, HTML));
  made.querySelectorAll(".mb-figure").forEach((figure, i) => {
    try {
      cleanFigure(figure, data[i]);
    } catch {
      figure.replaceWith("(This is not a figure of the book's, and cannot be shown.)");
    }
  });
  return made;
}

// The package writes only listings in Markdown. Any other is shown as its text.
function fromMarkdown(text) {
  const [, , language, code = text] = text.match(/^(`{3,})(\w*)\n([^]*)\n\1$/) ?? [];
  return listing("mb-listing", ...(language === "python" ? highlighted(code) : [code]));
}

// The place for a run's outputs, which look as a notebook's do on the page.
export const outputArea = () => element("div", { className: "cell_output mb-output" });

export function addOutput(area, { printed, html, markdown, plain }) {
  const last = area.lastElementChild;
  if (printed === undefined) {
    if (html !== undefined) area.append(fromHtml(html));
    else area.append(markdown ? fromMarkdown(markdown) : listing("text_plain", plain));
    if (area.lastElementChild.querySelector(".mb-figure")) Function(FIGURE_SCRIPT)();
  } else if (last?.matches(".mb-printed")) last.querySelector("pre").append(printed);
  else area.append(listing("stream mb-printed", printed));
}
