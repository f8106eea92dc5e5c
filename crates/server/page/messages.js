// The view of one message: a question that can be edited, or a reply that can be asked for again.

import { button, copyButton, element, fitToText, isComposing, setText, submitOnEnter } from "./dom.js";
import { thumbnail } from "./images.js";
import { markdown } from "./markdown.js";
import { hasSeveralModels } from "./status.js";

const SILENT_SECONDS = 5;
const ENDINGS = { length: "Reached the token limit", stopped: "Stopped", null: "Unfinished" };

export class QuestionView {
  #edit = button("Edit", () => this.#openEditor());
  #message;
  #resend;
  #shown;

  /** `resend` is given the new text and images, and says whether it has sent them. */
  constructor(message, versions, resend) {
    this.#message = message;
    this.#resend = resend;
    const pictures = message.images.map((src) => element("img", { src, alt: "Attached image" }));
    this.#shown = [...pictures, ...(message.text ? [element("p", {}, [message.text])] : []), element("footer", {}, [versions, this.#edit])];
    this.node = element("article", { className: "user" }, this.#shown);
  }

  update(_message, running) {
    this.#edit.disabled = Boolean(running);
  }

  #openEditor() {
    const images = new Set(this.#message.images.keys());
    const field = element("textarea", { value: this.#message.text, rows: 1, ariaLabel: "Edited message", oninput: () => fitToText(field) });
    const remover = (index) => (event) => {
      images.delete(index);
      event.currentTarget.remove();
      field.focus();
    };
    const close = () => this.node.replaceChildren(...this.#shown);
    const cancel = () => {
      close();
      this.#edit.focus();
    };
    const tray = element("div", { className: "attachments" }, this.#message.images.map((src, index) => thumbnail(src, remover(index))));
    const form = element("form", { className: "box" }, [tray, field, button("Cancel", cancel), element("button", { className: "primary" }, ["Send"])]);
    form.onsubmit = (event) => {
      event.preventDefault();
      if (this.#resend({ text: field.value, images: this.#message.images.filter((_, index) => images.has(index)) })) close();
    };
    form.onkeydown = (event) => {
      if (event.key !== "Escape" || isComposing(event)) return;
      event.stopPropagation();
      cancel();
    };
    submitOnEnter(field);
    this.node.replaceChildren(form);
    fitToText(field);
    field.focus();
  }
}

export class ReplyView {
  #text = "";
  #thoughts = element("div", { className: "reasoning" });
  #fold = element("details", {}, [element("summary"), this.#thoughts]);
  #answer = element("div", { className: "answer" });
  #error = element("p", { className: "error" });
  #figures = element("span", { className: "figures" });
  #copy = element("span", {}, [copyButton(() => this.#text)]);
  #retry;

  constructor(versions, retry) {
    this.#retry = button("Retry", retry);
    const footer = element("footer", {}, [versions, this.#copy, this.#retry, this.#figures]);
    this.node = element("article", { className: "assistant" }, [this.#fold, this.#answer, this.#error, footer]);
  }

  update(reply, running) {
    const run = running?.reply === reply ? running : null;
    this.node.ariaBusy = Boolean(run);
    this.#fold.hidden = !reply.reasoning;
    setText(this.#fold.firstChild, run && !reply.text ? "Reasoning…" : "Reasoning");
    setText(this.#thoughts, reply.reasoning);
    if (this.#text !== reply.text) replaceChanged(this.#answer, markdown(reply.text));
    this.#text = reply.text;
    setText(this.#error, reply.error ?? "");
    this.#copy.hidden = Boolean(run) || !reply.text;
    this.#retry.hidden = Boolean(run);
    this.#retry.disabled = Boolean(running);
    const notes = [run ? progress(run) : ENDINGS[reply.ending], hasSeveralModels() && reply.model, ...measures(reply.figures)];
    setText(this.#figures, notes.filter(Boolean).join(" · "));
  }
}

function progress({ started, last, progress, hasSlowImages }) {
  const seconds = Math.floor((performance.now() - (last ?? started)) / 1000);
  if (last) return seconds >= SILENT_SECONDS && `No token for ${seconds} s`;
  const stage = progress ? `Reading the prompt: ${Math.round(progress * 100)}%` : "Waiting for the first token";
  const advice = hasSlowImages && seconds >= SILENT_SECONDS ? " · Images are read faster at low detail, under Settings" : "";
  return `${stage} · ${seconds} s${advice}`;
}

const count = (number, noun) => number && `${number} ${noun}${number === 1 ? "" : "s"}`;

function measures({ tokens, rate, firstSeconds, promptTokens, cached, trimmed, imagesLeftOut }) {
  return [
    count(tokens, "token"),
    rate && `${rate.toFixed(1)} tokens/s`,
    firstSeconds && `first after ${firstSeconds.toFixed(2)} s`,
    cached && `${cached} of ${promptTokens} prompt tokens cached`,
    trimmed && `${count(trimmed, "early token")} forgotten`,
    imagesLeftOut && `${count(imagesLeftOut, "early image")} left out`,
  ];
}

/** Blocks that have not changed are kept, and with them the reader's selection. */
function replaceChanged(parent, nodes) {
  const old = [...parent.childNodes];
  nodes.forEach((node, index) => {
    if (!old[index]) parent.append(node);
    else if (typeof node === "string" || !old[index].isEqualNode(node)) old[index].replaceWith(node);
  });
  for (const node of old.slice(nodes.length)) node.remove();
}
