// The message being written: its text, and images that were picked, pasted or dropped.

import { byId, fitToText, setText, submitOnEnter } from "./dom.js";
import { readImage, thumbnail } from "./images.js";

const input = byId("message");
const tray = byId("attachments");
let chat = null;
let shownImages = null;
let notice = null;
let reading = Promise.resolve();

export const focusComposer = () => input.focus();

/** Resolves once every file that was given is in its draft. */
export const attached = () => reading;

/** Shows an error or `{message}` above the box, or nothing. */
export function notify(error) {
  notice = error;
  setText(byId("notice"), error?.message ?? "");
}

export function clearPassingNotice() {
  if (notice?.isPassing) notify(null);
}

/** `model` is unknown while the server is down or needs a key. */
export function showComposer(shown, model) {
  chat = shown;
  const { text, images } = chat.draft;
  input.disabled = false;
  if (input.value !== text) {
    input.value = text;
    fitToText(input);
  }
  if (shownImages !== images) tray.replaceChildren(...images.map((src, index) => thumbnail(src, () => removeImage(index))));
  shownImages = images;

  const takesImages = model?.takes_images ?? true;
  byId("attach").hidden = !takesImages;
  byId("no-images").hidden = takesImages || !images.length;
  const hadFocus = [byId("send"), byId("stop")].find((control) => control === document.activeElement);
  byId("send").hidden = Boolean(chat.running);
  byId("stop").hidden = !chat.running;
  if (hadFocus?.hidden) focusComposer();
}

function removeImage(index) {
  chat.setDraft({ images: chat.draft.images.toSpliced(index, 1) });
  focusComposer();
}

function attach(files) {
  const target = chat;
  notify(null);
  for (const file of files) {
    const add = (url) => target.setDraft({ images: [...target.draft.images, url] });
    reading = reading.then(() => readImage(file)).then(add, () => notify({ message: `Cannot read ${file.name} as an image` }));
  }
}

input.oninput = () => {
  chat.setDraft({ text: input.value });
  fitToText(input);
};
submitOnEnter(input);

byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};

document.addEventListener("paste", (event) => {
  // Spreadsheets and word processors copy a picture of the selection along with its text.
  if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/rtf")) return;
  event.preventDefault();
  attach([...event.clipboardData.files]);
});

for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") attach([...event.dataTransfer.files]);
  });
}
