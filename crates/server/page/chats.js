// The chats. Each is a tree of messages, in which an edit or a retry is a new branch. Every message is a record of its
// own, so two tabs can add to one chat and neither overwrites the other.

import { explain, onOtherTabsWrites, readChat, readSummaries, SUMMARY, write } from "./storage.js";

const TITLE_LENGTH = 80;
const DRAFT = { text: "draft-text", images: "draft-images" };

const chats = new Map();
let changed = () => {};
let readFailure = null;

// `crypto.randomUUID` is missing on plain http.
const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(2)), (part) => part.toString(36)).join("");
const byAge = (a, b) => a.created - b.created;

class Chat {
  summary = { title: "", name: null, model: null, last: null, updated: Date.now() };
  draft = { text: "", images: [] };
  /** The reply that this tab is receiving, if any. */
  running = null;
  saveFailure = null;
  deleted = false;
  #messages = new Map();
  /** Records stay here until they are written, so that a failed write is made up for by the next. */
  #unsaved = new Map();
  #loading = null;

  constructor(id) {
    this.id = id;
  }

  get title() {
    return this.summary.name || this.summary.title;
  }

  load() {
    const read = () => readChat(this.id).then((records) => records.forEach((record) => this.apply(record)));
    return (this.#loading ??= read().catch((error) => (readFailure = error)));
  }

  /** The messages from the first to `last`. */
  thread(last = this.summary.last) {
    const thread = [];
    for (let message = this.#messages.get(last); message; message = this.#messages.get(message.parent)) thread.push(message);
    return thread.reverse();
  }

  /** The messages that follow `parent`, oldest first. They are versions of one another. */
  children(parent) {
    return [...this.#messages.values()].filter((message) => message.parent === parent).sort(byAge);
  }

  add(fields) {
    const message = { chat: this.id, id: newId(), created: Date.now(), ...fields };
    this.#messages.set(message.id, message);
    this.#unsaved.set(message.id, message);
    this.describe({ last: message.id, updated: message.created, title: this.#deriveTitle() });
    return message;
  }

  /** Takes back the last message of a branch. */
  remove({ id, parent }) {
    this.#messages.delete(id);
    this.#unsaved.set(id, { chat: this.id, id, removed: true });
    this.describe({ last: parent, title: this.#deriveTitle() });
  }

  /** Shows the branch through `message`, with the newest version of each message after it. */
  follow(message) {
    for (let next; (next = this.children(message.id).at(-1)); ) message = next;
    this.describe({ last: message.id });
  }

  /** Text and images are separate records, so that a keystroke does not write the photos again. */
  setDraft(fields) {
    Object.assign(this.draft, fields);
    for (const [field, value] of Object.entries(fields)) this.#unsaved.set(DRAFT[field], { chat: this.id, id: DRAFT[field], value });
    const title = this.#deriveTitle();
    if (title === this.summary.title) this.save();
    else this.describe({ title });
  }

  describe(fields) {
    Object.assign(this.summary, fields);
    this.save({ ...this.summary, chat: this.id, id: SUMMARY });
  }

  async save(record) {
    if (this.deleted) return;
    if (record) this.#unsaved.set(record.id, { ...record });
    changed();
    const records = [...this.#unsaved.values()];
    this.saveFailure = await write(records).then(() => null, (error) => error ?? true);
    if (!this.saveFailure) for (const written of records) if (this.#unsaved.get(written.id) === written) this.#unsaved.delete(written.id);
    changed();
  }

  async delete() {
    this.#forget();
    await write([{ chat: this.id, id: SUMMARY, removed: true }]).catch((error) => (readFailure ??= error));
    for (const chat of chats.values()) if (chat.saveFailure) chat.save();
  }

  /** Takes in a record from storage or from another tab. */
  apply(record) {
    const { id, removed, value } = record;
    const field = Object.keys(DRAFT).find((field) => DRAFT[field] === id);
    if (id === SUMMARY && removed) this.#forget();
    else if (this.#unsaved.has(id) || id === this.running?.reply.id) return;
    else if (id === SUMMARY) this.summary = { ...record, ...(this.running && { last: this.summary.last }) };
    else if (field) this.draft[field] = value;
    else if (removed) this.#messages.delete(id);
    else this.#messages.set(id, record);
  }

  #forget() {
    this.deleted = true;
    this.running?.controller.abort();
    chats.delete(this.id);
    changed();
  }

  #deriveTitle() {
    const { text, images } = this.children(null).at(-1) ?? this.draft;
    const characters = [...text.trim().slice(0, 2 * TITLE_LENGTH).replace(/\s+/g, " ")];
    return characters.slice(0, TITLE_LENGTH).join("") || (images.length ? "An image" : "");
  }
}

/** An id that is not known gives an empty chat. */
export function chatWithId(id = newId()) {
  if (!chats.has(id)) chats.set(id, new Chat(id));
  return chats.get(id);
}

/** Those that hold anything, latest first. */
export const listChats = () => [...chats.values()].filter((chat) => chat.title).sort((a, b) => b.summary.updated - a.summary.updated);

/** Why chats are not being kept, or nothing. */
export function storageProblem() {
  const failure = readFailure ?? [...chats.values()].find((chat) => chat.saveFailure)?.saveFailure;
  return failure ? explain(failure) : "";
}

/** Reads the list. `listener` is then called whenever a chat changes, in this tab or another. */
export async function loadChats(listener) {
  changed = listener;
  const apply = (records) => {
    for (const record of records) chatWithId(record.chat).apply(record);
    changed();
  };
  onOtherTabsWrites(apply);
  await readSummaries().then(apply, (error) => (readFailure = error));
}
