// The page against the real model.

import assert from "node:assert/strict";

import { giveImage, pageTest, send } from "./browser.mjs";

const KEY = process.env.TAILRACE_API_KEY;
const CHAT = "**/v1/chat/completions";

async function enterKey(page) {
  await page.getByLabel("API key").fill(KEY);
  await page.locator("#model").waitFor();
}

/** Gives the request's body, and the reply's element once it has ended. */
async function ask(page, text) {
  const request = page.waitForRequest(CHAT);
  await send(page, text);
  const body = (await request).postDataJSON();
  await page.locator("#send").waitFor();
  return { body, reply: page.locator(".assistant").last() };
}

const realTest = (name, run) => pageTest(name, run, { real: true });

realTest("a message that needs the key is kept until it is given", async (page) => {
  await page.getByLabel("Max tokens").fill("3");
  await ask(page, "Hello");
  assert.match(await page.locator("#notice").textContent(), /API key/);
  assert.equal(await page.locator("#message").inputValue(), "Hello");
  await enterKey(page);
  await page.reload();
  const { body, reply } = await ask(page, "Count to ten.");
  assert.deepEqual([body.messages.length, body.max_tokens], [1, 3]);
  assert.match(await reply.textContent(), /3 tokens/);
  assert.ok(!(await page.evaluate(() => JSON.stringify(localStorage))).includes(KEY));
});

realTest("a chat about an image", async (page) => {
  await enterKey(page);
  await page.getByLabel("Image detail").selectOption("low");
  await page.getByLabel("Max tokens").fill("80");
  await giveImage(page, "drop");
  await page.getByTitle("Remove").click();
  await giveImage(page, "paste");
  await page.getByTitle("Remove").waitFor();
  const first = await ask(page, "Describe this picture in one sentence.");
  assert.deepEqual(first.body.messages[0].content.map((part) => part.image_url?.detail), ["low", undefined]);
  assert.match(await first.reply.textContent(), /house.*tokens\/s/is);
  const second = await ask(page, "What color is the grass?");
  assert.match(await second.reply.textContent(), /The grass is green\..*prompt tokens cached/is);
  await page.locator("#cache", { hasText: /^[1-9].* [1-9]\d*% hit/ }).waitFor();
  await page.locator("#running", { hasText: "0" }).waitFor();
  assert.match(await page.locator("#memory").textContent(), /^[1-9].*iB of .*GiB$/);
  await page.screenshot({ path: "chat.png" });
});

realTest("a reply streams in, and stopping it frees the server", async (page) => {
  await enterKey(page);
  await page.route(CHAT, (route) => route.continue({ postData: { ...route.request().postDataJSON(), ignore_eos: true } }));
  await send(page, "Tell me a story.");
  await page.locator(".answer", { hasText: /\S/ }).waitFor();
  await page.locator("#running", { hasText: "1" }).waitFor();
  await page.locator("#stop").click();
  await page.locator("footer", { hasText: "Stopped" }).waitFor();
  await page.locator("#running", { hasText: "0" }).waitFor();
  await page.locator("#reset").click();
  assert.equal(await page.locator("article").count(), 0);
});
