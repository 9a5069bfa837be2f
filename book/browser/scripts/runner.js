// The page's side of the web worker. A page has one, which takes runs in the order asked.

const WORKER = new URL("worker.js", document.currentScript.src);

let worker = null;
let ready = false;
let running = null;
let waiting = [];

// Why nothing can run here, and what to do; or null.
export function obstacle() {
  if (location.protocol === "file:") {
    return (
      "A page opened as a file cannot start Python. In the book's folder, run “make serve” " +
      "or “python -m http.server --bind 127.0.0.1 --directory _build/html”, and open the " +
      "address that it prints."
    );
  }
  if (!globalThis.WebAssembly?.Suspending || !globalThis.Worker) {
    return (
      "This browser cannot run the simulator, which needs WebAssembly's stack switching (JSPI). " +
      "Use a recent Chrome or Firefox on a computer, or run the chapter in Jupyter."
    );
  }
  return null;
}

// A run has a `request`, and hears of its fate through the methods that are called below.
export function submit(run) {
  waiting.push(run);
  if (running) run.queued();
  else if (!ready) run.loading();
  advance();
}

export function cancel(run) {
  waiting = waiting.filter((other) => other !== run);
  if (run !== running) return;
  discardWorker(); // nothing else can interrupt an endless loop
  waiting.forEach((other) => other.loading());
  advance();
}

function discardWorker() {
  worker.onmessage = worker.onerror = null;
  worker.terminate();
  [worker, ready, running] = [null, false, null];
}

function advance() {
  if (running || !waiting.length) return;
  if (ready) {
    running = waiting.shift();
    running.started();
    worker.postMessage(running.request);
    waiting.forEach((run) => run.queued());
  } else if (!worker) {
    worker = new Worker(WORKER, { type: "module" });
    worker.onmessage = ({ data }) => MESSAGES[data.type](data);
    worker.onerror = (event) => {
      event.preventDefault();
      MESSAGES.failed({ reason: event.message ?? "its script did not load" });
    };
  }
}

const MESSAGES = {
  progress: ({ received, total }) => waiting.forEach((run) => run.progress(received, total)),
  output: ({ output }) => running?.output(output),
  above: () => running?.above(),
  started: () => running?.started(),
  ready() {
    ready = true;
    advance();
  },
  reply({ reply }) {
    const run = running;
    running = null;
    run.ended(reply);
    advance();
  },
  failed({ reason }) {
    const text = ready
      ? `Python crashed (${reason}). Run starts it afresh.`
      : `Python could not be loaded (${reason}). Check the connection, and press Run again.`;
    const lost = running ? [running] : waiting.splice(0);
    discardWorker();
    lost.forEach((run) => run.ended({ passed: false, text }));
    advance();
  },
};
