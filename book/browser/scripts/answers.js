// The reader's answers, in localStorage and in exported files. book/reference/browser.md has the
// format. Each answer has its own key, and a text that another would displace moves to `others`.

import moves from "./moves.json";

const FORMAT = 1;
const BOOK = "matmul-book";
const PREFIX = `${BOOK}:answer:`;
const DELETED = `${BOOK}:deleted:`;
const MOVES = new Map(Object.entries(moves)); // from an earlier edition's id to today's
const NEWER = "was saved by a newer edition of the book";

const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const isText = (value) => typeof value === "string";
const isAnswer = (value) =>
  isObject(value) &&
  (value.text === null || isText(value.text)) &&
  typeof value.solved === "boolean" &&
  Array.isArray(value.others) &&
  value.others.every(isText);

function parse(json) {
  try {
    return JSON.parse(json);
  } catch {
    return undefined;
  }
}

// Answers that storage would not take, by id. They last as long as the page, and are exported too.
// `stored` is what storage had at the time, to tell whether another tab has written since.
const unsaved = new Map();

addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());

// What storage has, and the `error` if it cannot be read. `text` is null at the starting point.
function load(id) {
  const answer = { text: null, solved: false, others: [] };
  try {
    const stored = localStorage.getItem(PREFIX + id);
    const { format, ...found } = parse(stored) ?? {};
    if (format > FORMAT) throw new Error(`an answer here ${NEWER}, and is left as it is`);
    if (format === FORMAT && isAnswer(found)) return { stored, answer: found };
    // What cannot be understood is kept as text, for the reader to salvage.
    return { stored, answer: { ...answer, others: stored === null ? [] : [stored] } };
  } catch (error) {
    return { answer, error };
  }
}

function write(id, answer) {
  const { error } = load(id);
  if (error) throw error;
  localStorage.setItem(PREFIX + id, JSON.stringify({ format: FORMAT, ...answer }));
}

const distinct = (texts) => [...new Set(texts)].filter(isText);

function merged(ours, theirs) {
  const text = ours.text ?? theirs.text;
  const others = [...ours.others, ...theirs.others, theirs.text === text ? null : theirs.text];
  return { ...ours, text, solved: ours.solved || theirs.solved, others: distinct(others) };
}

// An answer follows its exercise to another chapter. It is removed only once it has arrived.
for (const [from, to] of MOVES) {
  const { stored, answer } = load(from);
  if (!stored) continue;
  try {
    write(to, merged(load(to).answer, answer));
    localStorage.removeItem(PREFIX + from);
  } catch {
    // It stays under its old id, which the progress page lists and exports.
  }
}

export function read(id) {
  const [here, kept] = [load(id), unsaved.get(id)];
  if (!kept) return here.answer;
  return kept.stored === here.stored ? kept.answer : merged(kept.answer, here.answer);
}

// `change` is given the answer as it is now, which another tab may just have written.
export function update(id, change) {
  const old = read(id);
  const answer = { ...old, ...change(old) };
  answer.others = distinct(answer.others);
  try {
    write(id, answer);
    unsaved.delete(id);
  } catch (error) {
    unsaved.set(id, { answer, error, stored: load(id).stored });
  }
}

// Why this answer is not being saved, if it is not.
export const trouble = (id) => unsaved.get(id)?.error ?? load(id).error;

// Every answer by its id, and how many more there are that a newer edition saved.
export function readAll() {
  let keys = [];
  try {
    keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  } catch (error) {
    if (!unsaved.size) throw error;
  }
  const stored = keys.map((key) => key.slice(PREFIX.length));
  const readable = stored.filter((id) => !load(id).error);
  const ids = distinct([...readable, ...unsaved.keys()]).sort();
  const newer = stored.length - readable.length;
  return { answers: new Map(ids.map((id) => [id, read(id)])), newer };
}

// Deleted versions wait in sessionStorage, which outlasts a reload and has room of its own.
export function deleted(id) {
  try {
    return JSON.parse(sessionStorage.getItem(DELETED + id)) ?? [];
  } catch {
    return [];
  }
}

// It throws, and deletes nothing, if there would be no way back.
export function deleteVersion(id, text) {
  sessionStorage.setItem(DELETED + id, JSON.stringify([...deleted(id), text]));
  update(id, ({ others }) => ({ others: others.filter((x) => x !== text) }));
}

export function undoDelete(id) {
  const texts = deleted(id);
  update(id, ({ others }) => ({ others: [...others, texts.pop()] }));
  sessionStorage.setItem(DELETED + id, JSON.stringify(texts));
}

export function exported(answers) {
  const file = { book: BOOK, format: FORMAT, answers: Object.fromEntries(answers) };
  return JSON.stringify(file, null, 2);
}

// Adds all of a file's answers, or none. Says how many, and which differ from one that is here.
export function importFile(json) {
  const file = parse(json);
  if (file?.book !== BOOK) throw new Error("this is not a file of answers that the book exported");
  if (file.format > FORMAT) throw new Error(`this file ${NEWER}`);
  if (file.format !== FORMAT || !isObject(file.answers)) throw new Error("this file is damaged");
  const entries = Object.entries(file.answers).map(([id, x]) => [MOVES.get(id) ?? id, x]);
  const damaged = entries.find(([, answer]) => !isAnswer(answer));
  if (damaged) throw new Error(`this file's answer to “${damaged[0]}” is damaged`);

  const before = [];
  const differing = [];
  try {
    for (const [id, theirs] of entries) {
      before.push([PREFIX + id, localStorage.getItem(PREFIX + id)]);
      const ours = read(id);
      if (ours.text !== null && theirs.text !== null && ours.text !== theirs.text) differing.push(id);
      write(id, merged(ours, theirs));
    }
  } catch (error) {
    for (const [key, stored] of before.reverse()) {
      if (stored === null) localStorage.removeItem(key);
      else localStorage.setItem(key, stored);
    }
    throw error;
  }
  for (const [id] of entries) unsaved.delete(id);
  dispatchEvent(new Event("mb-imported"));
  return { count: entries.length, differing };
}

// The browser's own words for these mean little to a reader.
export function explain(error) {
  if (error.name === "QuotaExceededError") return "the browser's storage for this site is full";
  if (error.name === "SecurityError") return "this browser does not let the site store anything";
  return error.message;
}

// Calls `listener` whenever an answer is solved or imported here, or changed in another tab.
export function watch(listener) {
  for (const type of ["storage", "mb-imported", "mb-solved"]) addEventListener(type, listener);
}

// Whether the browser promises not to clear the site's storage. It is asked once on each page.
let promise = null;
export const askToKeep = () => (promise ??= (async () => navigator.storage.persist())().catch(() => false));
