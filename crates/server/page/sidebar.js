// The list of chats.

import { arrange, button, byId, element, setText } from "./dom.js";

const rows = new WeakMap();

function row(chat) {
  const link = element("a", { href: `#${chat.id}` });
  const rename = () => {
    const name = prompt("Name this chat", chat.title);
    if (name !== null) chat.describe({ name: name.trim() });
  };
  const remove = () => {
    if (!confirm(`Delete “${chat.title}”? It cannot be brought back.`)) return;
    chat.delete();
    byId("chats").focus();
  };
  const actions = [button("✎", rename, { title: "Rename", ariaLabel: "Rename" }), button("×", remove, { title: "Delete", ariaLabel: "Delete" })];
  return element("li", {}, [link, ...actions]);
}

export function showChats(chats, current) {
  for (const chat of chats) {
    if (!rows.has(chat)) rows.set(chat, row(chat));
    const link = rows.get(chat).firstChild;
    setText(link, chat.title);
    link.ariaCurrent = chat === current ? "page" : null;
    link.classList.toggle("running", Boolean(chat.running));
  }
  arrange(byId("chat-list"), chats.map((chat) => rows.get(chat)));
}
