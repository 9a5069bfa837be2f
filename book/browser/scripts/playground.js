// The playground: a kernel's whole file in an editor, and the result, time and trace of its run.

import { button, dataOf, element } from "./dom.js";
import { drawing } from "./drawings.js";
import { Estimate } from "./estimate.js";
import { isLink, linkTo, readLink } from "./link.js";
import { Panel } from "./panel.js";
import { Parts } from "./parts.js";
import { NO_CARD, Settings } from "./settings.js";

const FROM_A_LINK =
  "This text came in a link. Nothing runs until you press Run, and your own work is as it was.";

class Playground extends Panel {
  constructor({ entries, parts, cards }) {
    super({
      label: "The kernel's source",
      offersExport: true,
      request: (text) => this.requestFor(text),
      onReply: (reply) => this.report(reply),
    });
    this.entries = entries;
    this.choice = element("select", { ariaLabel: "Version", onchange: () => this.choose() });
    for (const [label, members] of Map.groupBy(entries, ({ group }) => group)) {
      const options = members.map(({ name, title }) => element("option", { value: name }, title));
      this.choice.append(element("optgroup", { label }, ...options));
    }
    this.linkOption = element("option", { value: "" });
    this.notice = element("p", { className: "mb-notice", role: "note" });
    this.settings = new Settings(cards, () => this.edited());
    this.parts = new Parts(parts, this);
    this.estimate = new Estimate();
    [this.result, this.drawings] = [element("section"), element("div")];
    this.shared = element("div", { className: "mb-buttons mb-shared", ariaLive: "polite" });
    this.resetButton.after(button("Share a link", () => this.share()));
    this.editor.element.after(this.parts.element);
    this.buttons.after(this.shared);
  }

  // A link's texts are saved under an id of their own, so they displace nothing.
  enter(entry, link = null) {
    const id = `playground/${link?.id ?? entry.name}`;
    this.entry = entry;
    this.notice.textContent = link ? FROM_A_LINK : "";
    this.linkOption.textContent = `From a link, after ${entry.title}`;
    if (link) this.choice.prepend(this.linkOption);
    else this.linkOption.remove();
    this.choice.value = link ? "" : entry.name;
    this.settings.open(id, entry.settings, link?.settings);
    this.open(id, link?.text ?? entry.source);
    this.parts.open(id, link?.parts);
    this.shared.replaceChildren();
  }

  named(name) {
    return this.entries.find((entry) => entry.name === name);
  }

  choose() {
    history.replaceState(null, "", `?version=${this.choice.value}`); // so that a reload stays on it
    this.enter(this.named(this.choice.value));
  }

  async followLink() {
    try {
      const link = await readLink();
      const unknown = Object.keys(link.parts).find((name) => !this.parts.sources.has(name));
      if (unknown) throw new Error(`this edition has no part called ${unknown.slice(0, 60)}`);
      this.enter(this.named(link.version) ?? this.named("own"), link);
    } catch (error) {
      this.notice.textContent = `The link could not be opened: ${error.message}.`;
    }
  }

  async share() {
    const { entry, editor, parts, settings } = this;
    try {
      const texts = { text: editor.text, parts: parts.texts, settings: settings.texts };
      const value = await linkTo({ version: entry.name, ...texts });
      const field = element("input", { value, readOnly: true, ariaLabel: "The link" });
      this.shared.replaceChildren(field);
      field.select();
      const copied = await navigator.clipboard?.writeText(value).then(() => true, () => false);
      this.shared.append(copied ? "Copied." : "Copy it from here.");
    } catch (error) {
      this.shared.replaceChildren(`There is no link: ${error.message}.`);
    }
  }

  requestFor(text) {
    const { entry, parts, settings } = this;
    const [problem, parameters] = [settings.valuesOf("Problem"), settings.valuesOf("cfg")];
    const changes = Object.entries(parameters).filter(([key, x]) => x !== entry.settings.cfg[key]);
    const isEdited = text !== entry.source || parts.opened.size;
    const what = [entry.name, ...(isEdited ? ["edited"] : []), ...changes.map((x) => x.join("="))];
    this.toEstimate = [settings.valuesOf("Estimate"), what.join(" ")];
    const version = entry.isRung ? entry.name : null;
    return { task: "playground", version, text, parts: parts.texts, problem, parameters };
  }

  report(reply) {
    this.estimate.clear();
    this.drawings.replaceChildren(...(reply?.drawings ?? []).map(drawing));
    this.result.replaceChildren();
    if (!reply?.result) return;
    this.result.append(element("h2", {}, "The result"), element("pre", { tabIndex: 0 }, reply.result));
    // The speed of a wrong kernel means nothing.
    if (reply.passed === false || (this.toEstimate[0].card ?? NO_CARD) === NO_CARD) return;
    this.stopButton.disabled = false;
    this.estimate.start(...this.toEstimate, () => this.stop());
  }

  editorOf(name, ...rest) {
    return this.parts.opened.get(name)?.editor ?? super.editorOf(name, ...rest);
  }

  edited() {
    super.edited();
    this.shared.replaceChildren(); // that link has the old text
  }

  stop(words) {
    const isEstimating = this.estimate.job && words === "Stopped.";
    this.estimate.stop();
    super.stop(isEstimating ? undefined : words); // the verdict stands
  }

  reset() {
    this.settings.reset();
    this.parts.reset();
    super.reset();
  }
}

export function setUpPlayground(root) {
  const data = dataOf(root);
  const ground = new Playground(data);
  const top = element("div", { className: "mb-settings" }, ground.choice, ground.notice);
  top.append(ground.settings.element);
  const below = [ground.estimate.element, ground.result, ground.drawings];
  root.replaceChildren(top, ground.element, ...below);
  const asked = new URLSearchParams(location.search).get("version");
  ground.enter(ground.named(asked) ?? ground.named(data.first));
  const follow = () => isLink() && ground.followLink();
  addEventListener("hashchange", follow);
  follow();
}
