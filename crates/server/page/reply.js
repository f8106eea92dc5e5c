// Asks the server for a reply, and writes it into the chat as it arrives.

import { openChat, RequestError, TOO_LARGE } from "./api.js";
import { sampling, setting } from "./settings.js";

const SAVE_INTERVAL_MS = 1000;
/** For the images of one request. It is under the server's default limit on a body. */
const IMAGE_BYTES = 24 << 20;
const LEFT_OUT = { type: "text", text: "[Left out: an image, because the chat has too many.]" };

/** Gives the reply once it has ended, and the error if one ended it. */
export async function receiveReply(chat, question, model, changed) {
  const thread = chat.thread(question.id);
  const reply = chat.add({ parent: question.id, role: "assistant", model, text: "", reasoning: "", ending: null, figures: {} });
  const run = { controller: new AbortController(), reply, started: performance.now(), first: null, last: null, pieces: 0, progress: 0 };
  run.hasSlowImages = question.images.length > 0 && setting("detail") === "high";
  const save = () => chat.save(reply);
  const timer = setInterval(save, SAVE_INTERVAL_MS);
  addEventListener("pagehide", save);
  chat.running = run;
  let failure = null;
  try {
    for await (const chunk of await open(thread, run)) {
      add(chunk, run);
      changed();
    }
    reply.ending ??= "stop";
  } catch (error) {
    failure = run.controller.signal.aborted ? null : error;
    Object.assign(reply, failure ? { ending: "error", error: error.message } : { ending: "stopped" });
  }
  clearInterval(timer);
  removeEventListener("pagehide", save);
  chat.running = null;
  save();
  return { reply, failure };
}

/** Every turn sends every image again, so the oldest are left out when the request would be too large. */
async function open(thread, { reply, controller }) {
  const sizes = thread.flatMap((message) => message.images ?? []).map((url) => url.length);
  const earlier = sizes.length - thread.at(-1).images.length;
  const bytesFrom = (index) => sizes.slice(index).reduce((sum, size) => sum + size, 0);
  for (let budget = IMAGE_BYTES, leftOut = 0; ; budget = bytesFrom(leftOut) / 2) {
    while (leftOut < earlier && bytesFrom(leftOut) > budget) leftOut++;
    reply.figures.imagesLeftOut = leftOut;
    const fields = { model: reply.model, messages: spell(thread, leftOut), truncation: "auto", ...sampling() };
    try {
      return await openChat(fields, controller.signal);
    } catch (error) {
      if (error.status !== TOO_LARGE) throw error;
      const advice = "This is more than the server takes at once. Send fewer images or less text, or raise its --max-body-size";
      if (leftOut === earlier) throw new RequestError(advice, TOO_LARGE);
    }
  }
}

function spell(thread, leftOut) {
  const image = (url) => (leftOut-- > 0 ? LEFT_OUT : { type: "image_url", image_url: { url, detail: setting("detail") } });
  const turns = thread.flatMap(({ role, text, images, reasoning }) => {
    if (role === "user") return { role, content: [...images.map(image), { type: "text", text }] };
    return text || reasoning ? { role, content: text, reasoning_content: reasoning || null } : [];
  });
  return setting("system") ? [{ role: "system", content: setting("system") }, ...turns] : turns;
}

function add({ progress, model, choices, usage }, run) {
  const { reply } = run;
  const { delta, finish_reason } = choices?.[0] ?? {};
  run.progress = progress ?? run.progress;
  reply.model = model ?? reply.model;
  reply.ending = finish_reason ?? reply.ending;
  if (delta?.content || delta?.reasoning_content) {
    reply.text += delta.content ?? "";
    reply.reasoning += delta.reasoning_content ?? "";
    run.last = performance.now();
    run.first ??= run.last;
    // A piece is nearly always one token, and stands in for the count until the server gives it.
    reply.figures.tokens = ++run.pieces;
    reply.figures.firstSeconds = (run.first - run.started) / 1000;
    reply.figures.rate = run.last > run.first ? (1000 * (run.pieces - 1)) / (run.last - run.first) : 0;
  }
  if (usage) {
    const { cached_tokens: cached, trimmed_tokens: trimmed } = usage.prompt_tokens_details ?? {};
    Object.assign(reply.figures, { tokens: usage.completion_tokens, promptTokens: usage.prompt_tokens, cached, trimmed });
  }
}
