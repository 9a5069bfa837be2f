// A link that carries the playground's texts and settings. They are after the "#", so no server
// sees them. Whoever made the link could have put anything there.

const MARK = "#text=";
const MOST_BYTES = 500_000;
const BASE64 = { alphabet: "base64url", omitPadding: true };

const isMapOf = (isValue) => (x) =>
  typeof x === "object" && x !== null && !Array.isArray(x) && Object.values(x).every(isValue);
const isText = (x) => typeof x === "string";

// `shared` has the `version`'s name, its `text`, the `parts` by name and the `settings`.
export async function linkTo(shared) {
  const json = new Blob([JSON.stringify({ format: 1, ...shared })]);
  if (json.size > MOST_BYTES) throw new Error("the text is too long for a link");
  const packed = new Response(json.stream().pipeThrough(new CompressionStream("deflate")));
  const code = new Uint8Array(await packed.arrayBuffer()).toBase64(BASE64);
  return `${location.href.split(/[?#]/)[0]}${MARK}${code}`;
}

export const isLink = () => location.hash.startsWith(MARK);

export async function readLink() {
  let [bytes, shared] = [0, null];
  const transform = (chunk, stream) => {
    if ((bytes += chunk.length) > MOST_BYTES) throw new Error();
    stream.enqueue(chunk);
  };
  try {
    const packed = new Blob([Uint8Array.fromBase64(location.hash.slice(MARK.length), BASE64)]);
    const json = packed.stream().pipeThrough(new DecompressionStream("deflate"));
    shared = await new Response(json.pipeThrough(new TransformStream({ transform }))).json();
  } catch {
    throw new Error(bytes > MOST_BYTES ? "its text is too long" : "it is damaged, or was cut short");
  }
  if (shared?.format > 1) throw new Error("it is from a newer edition of the book");
  const { version, text, parts, settings } = shared ?? {};
  if (![version, text].every(isText) || ![parts, settings].every(isMapOf(isText))) {
    throw new Error("it is damaged");
  }
  // Its last bytes are deflate's checksum, so they tell one link from another.
  return { version, text, parts, settings, id: `link-${location.hash.slice(-12)}` };
}
