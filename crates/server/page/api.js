// Requests to the server. Paths are relative, so the page also works under a proxy's prefix.

import { setting } from "./settings.js";

const CUT_OFF = "The connection closed before the reply ended";
export const TOO_LARGE = 413;
const LARGE_BODY = 1 << 20;

export class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  /** True if it no longer holds once the server answers again. */
  get isPassing() {
    return [undefined, 401, 502, 503, 504].includes(this.status);
  }
}

export async function request(path, options = {}) {
  const key = setting("key");
  // A header is a string of bytes, and the server compares them with its key's UTF-8.
  const headers = key ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  if (options.body) headers["content-type"] = "application/json";
  const response = await fetch(path, { ...options, headers }).catch(async ({ name }) => {
    if (name === "TimeoutError") throw new RequestError("The server is not answering");
    // A server that refuses a body hangs up while it is being sent, and the browser may then hide the status.
    const isRefused = name !== "AbortError" && options.body?.length > LARGE_BODY && (await fetch("health").catch(() => null));
    throw isRefused ? new RequestError("The server refused the request", TOO_LARGE) : new RequestError("Cannot reach the server");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new RequestError(key ? "The API key is wrong: correct it under Settings" : "This server needs an API key: enter it under Settings", 401);
  }
  const message = (await response.json().catch(() => null))?.error?.message ?? `The server answered ${response.status}`;
  throw new RequestError(message, response.status);
}

/** Gives a chat completion's chunks, and `{progress}` for each comment. A stream that ends early throws. */
export async function openChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  return chunks((await request("v1/chat/completions", { method: "POST", body, signal })).body);
}

async function* chunks(body) {
  for await (const line of lines(body)) {
    if (line === "data: [DONE]") return;
    const progress = /^: ?prefill (\d+)\/(\d+)/.exec(line);
    if (progress) yield { progress: progress[1] / progress[2] };
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new RequestError(CUT_OFF);
}

/** A broken connection ends them, as a closed one does. */
async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let read; !(read = await reader.read().catch(() => ({ done: true }))).done; ) {
    const whole = (partial + read.value).split("\n");
    partial = whole.pop();
    yield* whole;
  }
}
