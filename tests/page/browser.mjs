// Opens the page, and fails any test in which it throws, breaks its policy or asks another host for anything.

import assert from "node:assert/strict";
import { after, test } from "node:test";

import { chromium } from "playwright-core";

import { delta, DONE, Mock } from "./mock.mjs";

const { CHROMIUM, TAILRACE_URL } = process.env;
export const PHONE = { width: 360, height: 740 };

const browser = await chromium.launch({ executablePath: CHROMIUM, args: ["--disable-gpu", "--disable-quic"] });
after(() => browser.close());

/** `run` gets the page and the mock. `before` gets them before the page loads. With `real` there is no mock. */
export function pageTest(name, run, { real = false, before } = {}) {
  test(name, async (test) => {
    const mock = real ? null : await new Mock().start();
    const origin = mock?.url ?? TAILRACE_URL;
    const context = await browser.newContext({ viewport: { width: 1280, height: 740 } });
    test.after(() => context.close().then(() => mock?.close()));
    context.setDefaultTimeout(real ? 120_000 : 30_000);
    const faults = [];
    context.on("weberror", (error) => faults.push(error.error().message));
    context.on("console", (message) => /Security Policy|Trusted/.test(message.text()) && faults.push(message.text()));
    context.on("request", (request) => request.url().startsWith(`${origin}/`) || faults.push(request.url()));
    const page = await context.newPage();
    await before?.(page, mock);
    await page.goto(origin);
    await page.locator("#message:enabled").waitFor();
    await run(page, mock);
    assert.deepEqual(faults, []);
  });
}

export async function send(page, text) {
  await page.locator("#message").fill(text);
  await page.locator("#message").press("Enter");
}

/** Answers the next request, and gives the reply's element once it has ended. */
export async function finish(page, mock, content, { reasoning = "", ending = DONE } = {}) {
  const stream = await mock.stream();
  await page.locator("#stop:not([hidden])").waitFor({ state: "attached" });
  stream.end(delta({ reasoning_content: reasoning }) + delta({ content }) + ending);
  await page.locator("#stop[hidden]").waitFor({ state: "attached" });
  return page.locator(".assistant").last();
}

export async function exchange(page, mock, question, answer, options) {
  await send(page, question);
  return finish(page, mock, answer, options);
}

/** Waits until the elements of `selector` hold exactly these texts. */
export async function expectTexts(page, selector, texts) {
  const read = () => page.locator(selector).allTextContents();
  for (let tries = 0; tries < 600 && JSON.stringify(await read()) !== JSON.stringify(texts); tries++) await page.waitForTimeout(50);
  assert.deepEqual(await read(), texts);
}

/** Draws a house, and hands it to the page in a `paste` or `drop` event. With `grain` it is as large as a photo. */
export function giveImage(page, type, { scale = 1, grain = 0 } = {}) {
  const give = async ({ type, scale, grain }) => {
    const draw = () => {
      const canvas = new OffscreenCanvas(512 * scale, 340 * scale);
      const pen = canvas.getContext("2d", { willReadFrequently: true });
      pen.scale(scale, scale);
      for (const [colour, path] of [
        ["#a8dcf7", "M0 0h512v340H0z"],
        ["#55ad4b", "M0 255h512v85H0z"],
        ["#ffd22e", "M400 70a38 38 0 1 0 0-1z"],
        ["#d8362d", "M165 160h170v125H165z"],
        ["#4d3a32", "M143 162l107-88 107 88zM232 213h38v72h-38z"],
        ["#fff", "M183 185h34v34h-34zM285 185h34v34h-34z"],
        ["#6d4c35", "M66 200h18v80H66z"],
        ["#2b7d35", "M28 175a47 47 0 1 0 0-1z"],
      ]) {
        pen.fillStyle = colour;
        pen.fill(new Path2D(path));
      }
      if (!grain) return canvas.convertToBlob();
      const pixels = pen.getImageData(0, 0, canvas.width, canvas.height);
      for (let at = 1, seed = 1; at < pixels.data.length; at += 4) pixels.data[at] += ((seed = Math.imul(seed, 69069) + 1) >>> 16) % grain;
      pen.putImageData(pixels, 0, 0);
      return canvas.convertToBlob({ type: "image/jpeg", quality: 1 });
    };
    const blob = await (window.house ??= draw());
    const data = new DataTransfer();
    data.items.add(new File([blob], "house", { type: blob.type }));
    document.dispatchEvent(type === "paste" ? new ClipboardEvent(type, { clipboardData: data }) : new DragEvent(type, { dataTransfer: data }));
    return blob.size;
  };
  return page.evaluate(give, { type, scale, grain });
}
