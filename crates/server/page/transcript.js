// Shows a chat's current branch, and keeps its end in view unless the reader has scrolled away.

import { arrange, button, byId, element, setText } from "./dom.js";
import { QuestionView, ReplyView } from "./messages.js";

const FOLLOW_PIXELS = 60;
const scroller = byId("scroller");
let shown = new Map();
let following = true;
let lastTop = 0;
/** After a step between versions, the arrow that was pressed is in another message's view. */
let refocus = null;

export function scrollToEnd() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

// Only the reader scrolls upwards. The gap also opens when a reply grows, or when the box below it does.
scroller.onscroll = () => {
  const gap = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  following = scroller.scrollTop < lastTop ? gap < 2 : following || gap < FOLLOW_PIXELS;
  lastTop = scroller.scrollTop;
};
const observer = new ResizeObserver(() => following && scrollToEnd());
for (const box of [scroller, byId("transcript")]) observer.observe(box);

/** `actions` has `edit(question, fields)` and `retry(reply)`. */
export function showTranscript(chat, actions) {
  const entries = chat.thread().map((message) => {
    const entry = shown.get(message.id) ?? newEntry(chat, message, actions);
    entry.view.update(message, chat.running);
    showVersions(entry.versions, chat, message);
    return [message.id, entry];
  });
  shown = new Map(entries);
  arrange(byId("transcript"), entries.map(([, { view }]) => view.node));
  shown.get(refocus?.id)?.versions.children[refocus.arrow].focus();
  refocus = null;
}

function newEntry(chat, message, actions) {
  const step = (by) => () => {
    const all = chat.children(message.parent);
    const next = all.at((all.findIndex(({ id }) => id === message.id) + by) % all.length);
    refocus = { id: next.id, arrow: 1 + by };
    chat.follow(next);
  };
  const arrows = [button("‹", step(-1), { ariaLabel: "Previous version" }), element("span"), button("›", step(1), { ariaLabel: "Next version" })];
  const versions = element("span", { className: "versions" }, arrows);
  const view =
    message.role === "user"
      ? new QuestionView(message, versions, (fields) => actions.edit(message, fields))
      : new ReplyView(versions, () => actions.retry(message));
  return { view, versions };
}

function showVersions(node, chat, message) {
  const all = chat.children(message.parent);
  node.hidden = all.length < 2 || Boolean(chat.running);
  setText(node.children[1], `${all.indexOf(message) + 1}/${all.length}`);
}
