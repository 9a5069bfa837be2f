// The playground's fields. Their values are saved for each kernel, as the texts that were typed.

import { element } from "./dom.js";

const PREFIX = "matmul-book:settings:";
export const NO_CARD = "none";

function stored(id) {
  try {
    return JSON.parse(localStorage.getItem(PREFIX + id)) ?? {};
  } catch {
    return {};
  }
}

export class Settings {
  constructor(cards, onChange) {
    this.cards = [...cards, NO_CARD];
    this.element = element("div", { oninput: () => (this.save(), onChange()) });
  }

  // `groups` has the book's values, by each group's title. A link brings its own `start`.
  open(id, groups, start = {}) {
    Object.assign(this, { id, groups, start, fields: new Map() });
    const field = (group, name) => {
      const key = `${group}/${name}`;
      const input =
        name === "card"
          ? element("select", {}, ...this.cards.map((x) => element("option", {}, x)))
          : element("input", { type: "number", min: 0 });
      input.ariaLabel = group === "Estimate" ? `${name} of the estimate` : name;
      this.fields.set(key, { group, name, input });
      return element("label", {}, element("span", { ariaHidden: true }, name), input);
    };
    const fieldset = ([group, values]) => {
      const fields = Object.keys(values).map((name) => field(group, name));
      return element("fieldset", {}, element("legend", {}, group), ...fields);
    };
    this.element.replaceChildren(...Object.entries(groups).map(fieldset));
    this.fill(stored(id));
  }

  fill(texts) {
    for (const [key, { group, name, input }] of this.fields) {
      input.value = texts[key] ?? this.start[key] ?? this.groups[group][name] ?? "";
      if (input.selectedIndex < 0) input.selectedIndex = 0;
    }
  }

  get texts() {
    return Object.fromEntries([...this.fields].map(([key, { input }]) => [key, input.value]));
  }

  // An empty field is Python's None. Python checks the values, and names any that is wrong.
  valuesOf(title) {
    const fields = [...this.fields.values()].filter(({ group }) => group === title);
    const value = (input) => (input.type === "number" ? input.valueAsNumber : input.value);
    return Object.fromEntries(fields.map((x) => [x.name, x.input.value ? value(x.input) : null]));
  }

  save(texts = this.texts) {
    try {
      localStorage.setItem(PREFIX + this.id, JSON.stringify(texts));
    } catch {
      // They last as long as the page. The editor says when storage is full or blocked.
    }
  }

  reset() {
    this.save({});
    this.fill({});
  }
}
