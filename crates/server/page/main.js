// Ties the page together: which chat is open, and what sending, editing and retrying do to it.

import { chatWithId, listChats, loadChats, storageProblem } from "./chats.js";
import { attached, clearPassingNotice, focusComposer, notify, showComposer } from "./composer.js";
import { byId, isComposing, setText } from "./dom.js";
import { closePanel, showPanel } from "./panels.js";
import { receiveReply } from "./reply.js";
import { form, recall, remember } from "./settings.js";
import { showChats } from "./sidebar.js";
import { modelNamed, watchServer } from "./status.js";
import { scrollToEnd, showTranscript } from "./transcript.js";

let current = null;
let frame = null;

const modelName = (chat) => chat.summary.model ?? recall("model");

function draw() {
  cancelAnimationFrame(frame);
  frame = null;
  if (!current) return;
  if (current.deleted) {
    current = chatWithId();
    history.replaceState(null, "", `#${current.id}`);
  }
  const model = modelNamed(modelName(current));
  if (model && byId("model").value !== model.id) byId("model").value = model.id;
  setText(byId("unsaved"), storageProblem());
  showChats(listChats(), current);
  showTranscript(current, { edit, retry });
  showComposer(current, model);
}

function changed() {
  frame ??= requestAnimationFrame(draw);
}

/** The address names the chat, so that reloading, going back and opening it in another tab all work. */
async function openAddressedChat() {
  const chat = chatWithId(location.hash.slice(1) || undefined);
  history.replaceState(null, "", `#${chat.id}`);
  const address = location.hash;
  await chat.load();
  if (location.hash === address) show(chat);
}

function show(chat) {
  current = chat;
  notify(null);
  showPanel();
  draw();
  scrollToEnd();
  focusComposer();
}

function canAsk(chat) {
  if (chat.running) return false;
  if (!form.checkValidity()) showPanel("panel");
  return form.reportValidity();
}

const isEmpty = ({ text, images }) => !text.trim() && !images.length;

function ask(chat, question) {
  const model = modelNamed(modelName(chat))?.id ?? modelName(chat);
  chat.describe({ model });
  const ended = receiveReply(chat, question, model, changed);
  if (chat === current) show(chat);
  return ended;
}

async function send(chat) {
  await attached();
  const draft = { ...chat.draft };
  if (isEmpty(draft) || !canAsk(chat)) return;
  const question = chat.add({ parent: chat.thread().at(-1)?.id ?? null, role: "user", ...draft });
  chat.setDraft({ text: "", images: [] });
  const { reply, failure } = await ask(chat, question);
  if (reply.text || reply.reasoning || !(failure || reply.ending === "stopped")) return;
  // A message that got no answer goes back to be edited. Left in the chat, a refused one would fail every later turn.
  chat.setDraft({ text: [draft.text, chat.draft.text].filter(Boolean).join("\n"), images: [...draft.images, ...chat.draft.images] });
  chat.remove(reply);
  chat.remove(question);
  if (failure) notify(failure);
  draw();
}

function edit({ parent }, fields) {
  if (isEmpty(fields) || !canAsk(current)) return false;
  ask(current, current.add({ parent, role: "user", ...fields }));
  return true;
}

function retry({ parent }) {
  if (canAsk(current)) ask(current, current.thread(parent).at(-1));
}

// Send and Stop take each other's place, so the second click of a double click lands on the other.
const isRepeat = (click) => click.detail > 1;
byId("send").onclick = (click) => !isRepeat(click);
byId("stop").onclick = (click) => isRepeat(click) || current.running?.controller.abort();
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send(current);
};
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !isComposing(event) && !closePanel()) current?.running?.controller.abort();
});
byId("reset").onclick = () => {
  const chat = current?.title === "" ? current : chatWithId();
  if (chat !== current) history.pushState(null, "", `#${chat.id}`);
  show(chat);
};
byId("chat-list").onclick = ({ target }) => {
  if (target.ariaCurrent) show(current);
};
byId("model").onchange = ({ target }) => {
  remember("model", target.value);
  current.describe({ model: target.value });
};
addEventListener("hashchange", openAddressedChat);

watchServer(() => {
  clearPassingNotice();
  changed();
});
await loadChats(changed);
await openAddressedChat();
