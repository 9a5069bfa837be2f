// The playground's estimate of the last run's time, beside that of the run before.

import { element } from "./dom.js";
import { addOutput, outputArea } from "./outputs.js";
import * as runner from "./runner.js";

const rounded = (x) => Number(x).toLocaleString("en", { maximumSignificantDigits: 3 });

function row(title, { what, problem, card, microseconds, operations }) {
  const speed = operations ? `, ${rounded(operations / microseconds / 1e6)} TFLOP/s` : "";
  const time = element("b", {}, `${rounded(microseconds)} µs${speed}`);
  return [element("dt", {}, title), element("dd", {}, time, `${what}; ${problem}, ${card}`)];
}

export class Estimate {
  constructor() {
    this.summary = element("div", { ariaLive: "polite" });
    this.outputs = outputArea();
    this.element = element("section", { className: "mb-estimate", hidden: true });
    this.element.append(element("h2", {}, "Estimated time"), this.summary, this.outputs);
  }

  // `what` says which kernel and parameters ran.
  start({ card, ...sizes }, what, onEnd) {
    const say = (words) => this.summary.replaceChildren(element("p", {}, words));
    const busy = () => say("Estimating…");
    this.element.hidden = false;
    this.element.dataset.state = "busy";
    this.job = {
      request: { task: "estimate", card, sizes },
      ...{ queued: busy, loading: busy, progress: busy, started: busy },
      output: (output) => addOutput(this.outputs, output),
      ended: (reply) => {
        this.job = null;
        this.element.dataset.state = reply.text ? "wrong" : "done";
        if (reply.text) say(`There is no estimate. ${reply.text}`);
        else this.show({ ...reply, what, card });
        onEnd();
      },
    };
    runner.submit(this.job);
  }

  show(now) {
    const before = this.last;
    const rows = [...row("This run", now), ...(before ? row("The run before", before) : [])];
    this.summary.replaceChildren(element("dl", {}, ...rows));
    this.last = now;
  }

  stop() {
    if (!this.job) return;
    runner.cancel(this.job);
    this.job = null;
    this.element.hidden = true;
  }

  clear() {
    this.stop();
    this.element.hidden = true;
    this.outputs.replaceChildren();
  }
}
