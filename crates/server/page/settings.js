// The settings form. It outlives the tab, except for the API key.

import { byId } from "./dom.js";

export const form = byId("settings");

/** Even naming a store throws where the browser blocks site data. A setting then lasts as long as the page. */
function withStore(name, use) {
  try {
    return use(name === "key" ? sessionStorage : localStorage, `tailrace.${name}`);
  } catch {
    return null;
  }
}

export const recall = (name) => withStore(name, (store, key) => store.getItem(key));
export const remember = (name, value) => withStore(name, (store, key) => store.setItem(key, value));

for (const field of form.elements) {
  field.value = recall(field.name) ?? field.value;
  field.oninput = () => remember(field.name, field.value);
}

export const setting = (name) => form.elements[name].value.trim();

/** Request fields. One that is left empty is left out, and so takes the server's default. */
export function sampling() {
  const numbers = [...form.elements].filter((field) => field.type === "number" && field.value);
  const fields = Object.fromEntries(numbers.map((field) => [field.name, field.valueAsNumber]));
  return { ...fields, reasoning_effort: setting("reasoning_effort") || null };
}
