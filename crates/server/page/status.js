// The server's health, its models, and the live figures from /metrics.

import { request } from "./api.js";
import { byId, element, setText } from "./dom.js";

const INTERVAL_MS = 1000;
const TIMEOUT_MS = 5000;
const picker = byId("model");
let models = [];
let previous = null;

/** The model of that name, or else the default. Undefined until the server has listed them. */
export const modelNamed = (name) => models.find((model) => model.id === name) ?? models[0];
export const hasSeveralModels = () => models.length > 1;

/** Calls `onAnswer` each time that the server is found to be well. */
export async function watchServer(onAnswer) {
  if (!document.hidden) {
    const problem = await poll().then(onAnswer, (error) => error.message);
    setText(byId("problem"), problem ?? "");
    if (problem) showNoFigures();
  }
  setTimeout(watchServer, INTERVAL_MS, onAnswer);
}

async function poll() {
  const get = (path) => request(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  // A worker that is stuck leaves its last figures in /metrics.
  await get("health");
  const [list, metrics] = await Promise.all([get("v1/models").then((reply) => reply.json()), get("metrics").then((reply) => reply.text())]);
  showModels(list.data.filter((model) => (model.kind ?? "generate") === "generate"));
  showFigures(parse(metrics));
}

function showModels(listed) {
  const names = (list) => JSON.stringify(list.map((model) => model.id));
  if (names(listed) !== names(models)) picker.replaceChildren(...listed.map(({ id }) => element("option", { value: id }, [id])));
  models = listed;
  picker.hidden = !models.length;
  picker.disabled = !hasSeveralModels();
}

/** A sample with labels is one model's, and is added to the others'. */
function parse(text) {
  const totals = { seconds: performance.now() / 1000 };
  for (const [, name, value] of text.matchAll(/^tailrace_(\w+)(?:\{.*\})? (\S+)$/gm)) totals[name] = (totals[name] ?? 0) + Number(value);
  return totals;
}

function showFigures(now) {
  const written = now.generated_tokens_total - previous?.generated_tokens_total;
  const hits = now.cached_tokens_total / now.prompt_tokens_total || 0;
  byId("running").textContent = now.requests_running ?? 0;
  byId("waiting").textContent = now.requests_waiting ?? 0;
  byId("rate").textContent = Math.max(0, Math.round(written / (now.seconds - previous?.seconds) || 0));
  byId("cache").textContent = `${size(now.prefix_cache_bytes)}, ${Math.round(hits * 100)}% hit`;
  showShare("state", now.kv_bytes, now.kv_budget_bytes);
  showShare("memory", now.memory_active_bytes, now.memory_limit_bytes);
  previous = now;
}

function showNoFigures() {
  previous = null;
  for (const figure of document.querySelectorAll("dd[id]")) figure.textContent = "–";
  for (const bar of document.querySelectorAll("dd progress")) bar.value = 0;
}

function showShare(id, used, limit) {
  byId(id).textContent = `${size(used)} of ${size(limit)}`;
  byId(`${id}-bar`).value = limit ? used / limit : 0;
}

const size = (bytes = 0) => (bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);
