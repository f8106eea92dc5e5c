// In a narrow window, the list of chats or the settings take the chat's place.

import { byId } from "./dom.js";

const toggles = [byId("toggle-chats"), byId("toggle-panel")];
const panelOf = (toggle) => byId(toggle.getAttribute("aria-controls"));
/** In a wide window the toggles are not shown, and so nothing is open. */
const openToggle = () => toggles.find((toggle) => toggle.ariaExpanded === "true" && toggle.offsetParent);

/** With no id, closes both. */
export function showPanel(id) {
  for (const toggle of toggles) toggle.ariaExpanded = panelOf(toggle).id === id;
  if (id) byId(id).focus();
}

/** False if none was open. */
export function closePanel() {
  const toggle = openToggle();
  showPanel();
  toggle?.focus();
  return Boolean(toggle);
}

for (const toggle of toggles) toggle.onclick = () => (toggle === openToggle() ? closePanel() : showPanel(panelOf(toggle).id));
