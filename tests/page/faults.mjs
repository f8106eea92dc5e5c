// The page when the server or the user does something awkward.

import assert from "node:assert/strict";

import { exchange, expectTexts, finish, giveImage, pageTest, PHONE, send } from "./browser.mjs";
import { delta, DONE } from "./mock.mjs";

const focused = (page) => page.evaluate(() => document.activeElement.id || document.activeElement.name);
const shows = (page, selector, hasText) => page.locator(selector, { hasText }).waitFor();

pageTest("photos are scaled down, and the oldest are left out of a request that is too large", async (page, mock) => {
  assert.ok((await giveImage(page, "drop", { scale: 6, grain: 12 })) > 5e6);
  await exchange(page, mock, "One", "a");
  const images = (body) => body.messages.flatMap(({ content }) => content[0].image_url?.url ?? []);
  const [{ length }] = images(mock.bodies[0]);
  assert.ok(length < 1e6);
  assert.equal(await page.locator(".user img").evaluate((image) => Math.round((image.naturalWidth * image.naturalHeight) / 2 ** 20)), 4);

  mock.bodyLimit = 1.5 * length;
  await giveImage(page, "drop");
  assert.match(await (await exchange(page, mock, "Two", "b")).textContent(), /1 early image left out/);
  assert.equal(images(mock.bodies[1]).length, 1);

  mock.bodyLimit = 0.5 * length;
  await giveImage(page, "drop");
  await send(page, "Three");
  await shows(page, "#notice", /fewer images.*--max-body-size/);
  assert.equal(await page.getByTitle("Remove").count(), 1);
});

pageTest("errors are whole on a phone, lose nothing, and go when their cause does", async (page, mock) => {
  const enterKey = async (key) => {
    await page.locator("#toggle-panel").click();
    await page.getByLabel("API key").fill(key);
    await page.keyboard.press("Escape");
  };
  await page.setViewportSize(PHONE);
  mock.key = "ключ";
  await enterKey("не тот");
  await giveImage(page, "drop");
  await send(page, "Hello");
  for (const place of ["#problem", "#notice"]) await shows(page, place, "The API key is wrong");
  assert.ok(await page.locator("#problem").evaluate((node) => node.scrollWidth <= node.clientWidth));
  await page.screenshot({ path: "narrow-error.png" });
  await enterKey("ключ");
  await expectTexts(page, "#problem, #notice", ["", ""]);

  mock.state = "down";
  await page.locator("#send").click();
  await expectTexts(page, "#problem, #notice", ["Cannot reach the server", "Cannot reach the server"]);
  await giveImage(page, "drop");
  mock.state = "well";
  await expectTexts(page, "#problem, #notice", ["", ""]);
  await page.locator("#send").click();
  await finish(page, mock, "Hi");
  assert.deepEqual(mock.bodies[0].messages[0].content.map((part) => part.text ?? part.type), ["image_url", "image_url", "Hello"]);
});

pageTest(
  "a wait shows its progress, and a server that is stuck, hung or killed does not look well",
  async (page, mock) => {
    await send(page, "Hello");
    const stream = await mock.stream();
    await shows(page, ".figures", /Waiting for the first token · [1-9]\d* s/);
    stream.write(": prefill 250/1000\n\n");
    await shows(page, ".figures", "Reading the prompt: 25%");
    stream.write(delta({ content: "Half a" }));
    for (const [state, words] of [["stuck", "the worker is stuck"], ["hung", "not answering"]]) {
      mock.state = state;
      await shows(page, "#problem", words);
      await expectTexts(page, "#running", ["–"]);
    }
    stream.destroy();
    await shows(page, ".assistant", /Half a.*The connection closed before the reply ended/);
  },
  // Timeouts pass ten times as fast.
  { before: (page) => page.addInitScript(() => (AbortSignal.timeout = ((timeout) => (ms) => timeout(ms / 10))(AbortSignal.timeout.bind(AbortSignal)))) },
);

pageTest("a double click sends once, and the view follows a reply until the reader scrolls up", async (page, mock) => {
  const gap = () => page.locator("#scroller").evaluate((box) => new Promise((resolve) => {
    requestAnimationFrame(() => requestAnimationFrame(() => resolve(box.scrollHeight - box.scrollTop - box.clientHeight)));
  }));
  await page.locator("#message").fill("Hello");
  await page.locator("#send").dblclick({ delay: 50 });
  const stream = await mock.stream();
  const write = async (word) => {
    stream.write(delta({ content: `${"line\n\n".repeat(40)}${word}\n\n` }));
    await shows(page, ".answer", word);
  };
  await write("first");
  for (let line = 0; line < 5; line++) await page.locator("#message").press("Shift+Enter");
  await write("second");
  assert.ok((await gap()) < 2);
  await page.locator("#scroller").evaluate((box) => box.scrollBy(0, -30));
  await gap();
  await write("third");
  assert.ok((await gap()) > 500);
  stream.end(DONE);
  await page.locator("#send").waitFor();
  assert.doesNotMatch(await page.locator(".figures").textContent(), /Stopped/);
  assert.equal(mock.bodies.length, 1);
});

pageTest("the keyboard never loses its place, and a bad setting sends nothing", async (page, mock) => {
  await page.setViewportSize(PHONE);
  await giveImage(page, "paste");
  await page.getByTitle("Remove").press("Enter");
  assert.equal(await focused(page), "message");

  await send(page, "Hello");
  (await mock.stream()).write(delta({ content: "Hi" }));
  await shows(page, ".answer", "Hi");
  await page.locator("#toggle-panel").press("Enter");
  await page.keyboard.press("Tab");
  assert.equal(await focused(page), "system");
  await page.getByLabel("Top p").fill("7");
  await page.keyboard.press("Escape");
  assert.deepEqual([await focused(page), await page.locator("#panel").isVisible()], ["toggle-panel", false]);
  await page.locator("#stop").press("Enter");
  await shows(page, ".figures", "Stopped");
  assert.equal(await focused(page), "message");

  await send(page, "Again");
  await page.locator("#panel").waitFor();
  assert.deepEqual([await focused(page), mock.bodies.length], ["top_p", 1]);
});
