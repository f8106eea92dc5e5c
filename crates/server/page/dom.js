// The only way that this page makes elements. Strings become text nodes, so nothing is ever parsed as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export const button = (text, onclick, properties = {}) => element("button", { type: "button", onclick, ...properties }, [text]);

export function copyButton(getText) {
  const copy = async () => {
    node.textContent = await navigator.clipboard.writeText(getText()).then(() => "Copied", () => "Cannot copy");
    setTimeout(() => (node.textContent = "Copy"), 1500);
  };
  // Browsers offer the clipboard only to https and localhost.
  const node = button("Copy", copy, { hidden: !navigator.clipboard });
  return node;
}

/** Writing the same text again would drop the reader's selection, and make a screen reader repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Makes `nodes` the children. Those already in place are not moved, which would take the focus from them. */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  nodes.forEach((node, index) => parent.children[index] === node || parent.insertBefore(node, parent.children[index] ?? null));
}

/** Enter also picks a candidate in an input method, and Safari reports that only by this code. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}

export function fitToText(field) {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight + field.offsetHeight - field.clientHeight}px`;
}
