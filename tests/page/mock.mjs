// Stands between the browser and the server. The page's files are the server's own, and the API does as a test says.

import { once } from "node:events";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

export const event = (data) => `data: ${JSON.stringify(data)}\n\n`;
export const delta = (fields) => event({ choices: [{ delta: fields }] });
export const DONE = "data: [DONE]\n\n";

const files = new Map();

async function file(path) {
  const response = await fetch(process.env.TAILRACE_URL + path);
  return { status: response.status, headers: Object.fromEntries(response.headers), body: await response.text() };
}

export class Mock {
  models = [{ id: "eyes", kind: "generate", takes_images: true }];
  key = null;
  bodyLimit = 32 << 20;
  /** "well", "down", "hung" or "stuck". */
  state = "well";
  /** The body of each chat request that was accepted. */
  bodies = [];
  #streams = [];
  #server = createServer((request, response) => this.#answer(request, response));

  async start() {
    await once(this.#server.listen(0, "127.0.0.1"), "listening");
    this.url = `http://127.0.0.1:${this.#server.address().port}`;
    return this;
  }

  close() {
    this.#server.close().closeAllConnections();
  }

  /** The response to the next chat request, with its headers sent. */
  async stream() {
    if (!this.#streams.length) await once(this.#server, "chat");
    return this.#streams.shift();
  }

  async #answer(request, response) {
    const send = (status, body) => response.writeHead(status).end(JSON.stringify(body));
    const refuse = (status, message) => send(status, { error: { message } });
    const { url, headers } = request;
    if (url === "/" || url.startsWith("/page/")) {
      if (!files.has(url)) files.set(url, await file(url));
      return response.writeHead(files.get(url).status, files.get(url).headers).end(files.get(url).body);
    }
    if (this.state === "down") return request.socket.destroy();
    if (this.state === "hung") return;
    if (url === "/health") return this.state === "stuck" ? refuse(503, "the worker is stuck") : send(200, { status: "ok" });
    if (this.key && Buffer.from(headers.authorization ?? "", "latin1").toString() !== `Bearer ${this.key}`) return refuse(401, "no");
    if (url === "/v1/models") return send(200, { data: this.models });
    if (url === "/metrics") return response.end('tailrace_requests_running{model="a"} 1\ntailrace_requests_running{model="b"} 2\n');
    if (headers["content-length"] > this.bodyLimit) return refuse(413, "the body is too large");
    this.bodies.push(await json(request));
    response.writeHead(200, { "content-type": "text/event-stream" }).flushHeaders();
    this.#streams.push(response);
    this.#server.emit("chat");
  }
}
