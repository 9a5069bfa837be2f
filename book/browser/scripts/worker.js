// The web worker: downloads Python, then runs the page's requests one at a time.

async function get(name, options) {
  const response = await fetch(new URL(`runtime/${name}`, location), options);
  if (!response.ok) throw new Error(`the server answered ${response.status} for ${name}`);
  return response;
}

// The files are stored compressed, so that the download is small from any server.
async function download() {
  const listed = await (await get("files.json", { cache: "no-cache" })).json();
  const total = listed.reduce((sum, file) => sum + file.bytes, 0);
  let received = 0;
  const count = (chunk, stream) => {
    received += chunk.length;
    postMessage({ type: "progress", received, total });
    stream.enqueue(chunk);
  };
  const unpack = async ({ name, stored }) => {
    const stream = (await get(stored)).body
      .pipeThrough(new TransformStream({ transform: count }))
      .pipeThrough(new DecompressionStream("deflate"));
    return [name, await new Response(stream).arrayBuffer()];
  };
  return new Map(await Promise.all(listed.map(unpack)));
}

async function start() {
  const files = await download();
  const load = (name) =>
    import(URL.createObjectURL(new Blob([files.get(name)], { type: "text/javascript" })));
  // Pyodide asks for its files by address. It gets them from here, and nothing from elsewhere.
  self.fetch = async (address) => {
    const name = String(address).split("/").pop();
    const headers = name.endsWith(".wasm") ? { "Content-Type": "application/wasm" } : {};
    return new Response(files.get(name), { status: files.has(name) ? 200 : 404, headers });
  };
  const pyodide = await (await load("pyodide.mjs")).loadPyodide({
    indexURL: new URL("runtime/", location).href,
    createPyodideModule: (await load("pyodide.asm.mjs")).default,
  });
  const extractDir = pyodide.runPython("import site; site.getsitepackages()[0]");
  for (const [name, bytes] of files) {
    if (name.endsWith(".whl")) pyodide.unpackArchive(bytes, "zip", { extractDir });
  }
  files.clear();
  return (await pyodide.runPythonAsync("from in_browser.worker import handle; handle")).copy();
}

const fail = (error) => postMessage({ type: "failed", reason: String(error?.message ?? error) });
const send = (json) => postMessage(JSON.parse(json));

start().then((handle) => {
  // Python can switch stacks only inside a call that is made this way.
  self.onmessage = ({ data }) =>
    handle
      .callPromising(JSON.stringify(data), send)
      .then((reply) => postMessage({ type: "reply", reply: JSON.parse(reply) }))
      .catch(fail);
  self.onunhandledrejection = ({ reason }) => fail(reason); // Python crashed on another stack
  postMessage({ type: "ready" });
}, fail);
