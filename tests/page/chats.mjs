// Keeping chats, editing and retrying, and picking a model.

import assert from "node:assert/strict";

import { exchange, expectTexts, finish, giveImage, pageTest, send } from "./browser.mjs";
import { delta, DONE } from "./mock.mjs";

const TITLES = "nav a";
const texts = (body) => body.messages.map(({ content }) => content.at(-1).text ?? content);
const draft = (page) => page.locator("#message:enabled").inputValue();

/** Every record, read as another version of the page would read them. */
function stored(page) {
  return page.evaluate(async () => {
    const result = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
    const database = await result(indexedDB.open("tailrace"));
    return result(database.transaction("records").objectStore("records").getAll()).finally(() => database.close());
  });
}

async function deleteChat(page, title) {
  page.once("dialog", (dialog) => dialog.accept());
  const row = page.locator("nav li", { hasText: title });
  await row.hover();
  await row.getByLabel("Delete").click();
}

const turns = (page, expected) => expectTexts(page, "article p:not(.error)", expected);

pageTest("a chat and its unsent text outlive a reload, New chat and going back", async (page, mock) => {
  await giveImage(page, "paste");
  await exchange(page, mock, "First", "One");
  await giveImage(page, "drop");
  await page.getByTitle("Remove").waitFor();
  await page.locator("#message").fill("Unsent");
  await page.reload();
  await turns(page, ["First", "One"]);
  assert.deepEqual([await draft(page), await page.locator("main img").count()], ["Unsent", 2]);

  await page.locator("#reset").click();
  await page.locator("#message").fill("Only typed");
  await page.locator("#reset").click();
  await send(page, "Second");
  const stream = await mock.stream();
  stream.write(delta({ content: "Tw" }));
  await expectTexts(page, TITLES, ["Second", "Only typed", "First"]);
  await page.goBack();
  await page.goBack();
  await turns(page, ["First", "One"]);
  assert.equal(await draft(page), "Unsent");
  stream.write(delta({ content: "o" }));
  await page.getByRole("link", { name: "Second" }).click();
  await turns(page, ["Second", "Two"]);
  while (!(await stored(page)).some((record) => record.text === "Two")) await page.waitForTimeout(100);
  await page.reload();
  await turns(page, ["Second", "Two"]);

  page.once("dialog", (dialog) => dialog.accept("Renamed"));
  await page.locator("nav li").first().hover();
  await page.getByLabel("Rename").first().click();
  await deleteChat(page, "First");
  await expectTexts(page, TITLES, ["Renamed", "Only typed"]);
  assert.doesNotMatch(JSON.stringify(await stored(page)), /First|Unsent|data:image/);
});

pageTest("an edit or a retry is a new version, and the old one is kept", async (page, mock) => {
  await exchange(page, mock, "A", "a");
  await exchange(page, mock, "B", "b");
  await page.getByText("Retry").last().click();
  await finish(page, mock, "b2");
  assert.deepEqual(texts(mock.bodies[2]), ["A", "a", "B"]);

  await page.getByText("Edit").first().click();
  await page.keyboard.press("Escape");
  await page.keyboard.press("Enter");
  await page.getByLabel("Edited message").fill("A2");
  await page.screenshot({ path: "edit.png" });
  await page.keyboard.press("Enter");
  await finish(page, mock, "c");
  assert.deepEqual(texts(mock.bodies[3]), ["A2"]);
  await page.reload();
  await turns(page, ["A2", "c"]);

  await page.getByRole("button", { name: "Previous version" }).click();
  await turns(page, ["A", "a", "B", "b2"]);
  assert.equal(await page.evaluate(() => document.activeElement.ariaLabel), "Previous version");
  await page.getByRole("button", { name: "Previous version" }).last().click();
  await turns(page, ["A", "a", "B", "b"]);
  await exchange(page, mock, "D", "d");
  assert.deepEqual(texts(mock.bodies[4]), ["A", "a", "B", "b", "D"]);
});

pageTest("two tabs see each other's messages, and neither overwrites the other's", async (page, mock) => {
  await exchange(page, mock, "A", "a");
  const other = await page.context().newPage();
  await other.goto(page.url());
  await send(page, "B");
  const stream = await mock.stream();
  await turns(other, ["A", "a", "B"]);
  await other.getByText("Retry").first().click();
  await finish(other, mock, "a2");
  stream.end(delta({ content: "b" }) + DONE);
  await turns(page, ["A", "a", "B", "b"]);
  await other.getByRole("button", { name: "Previous version" }).click();
  await turns(other, ["A", "a", "B", "b"]);
  assert.deepEqual((await stored(page)).flatMap((record) => record.text ?? []).sort(), ["A", "B", "a", "a2", "b"]);
  await deleteChat(other, "A");
  await turns(page, []);
});

pageTest(
  "each chat has its model, and an embedder is not offered",
  async (page, mock) => {
    await expectTexts(page, "#model option", ["eyes", "words"]);
    await exchange(page, mock, "A", "a");
    await page.locator("#reset").click();
    await page.locator("#model").selectOption("words");
    await giveImage(page, "drop");
    await page.locator("#no-images").waitFor();
    await page.getByTitle("Remove").click();
    assert.match(await (await exchange(page, mock, "B", "b")).textContent(), /words/);
    await page.goBack();
    await turns(page, ["A", "a"]);
    await exchange(page, mock, "C", "c");
    assert.deepEqual(mock.bodies.map((body) => body.model), ["eyes", "words", "eyes"]);
    await expectTexts(page, "#running", ["3"]);
  },
  { before: (_, mock) => mock.models.push({ id: "words", kind: "generate", takes_images: false }, { id: "vectors", kind: "embed" }) },
);

const SETTINGS = { system: "Be brief", temperature: 0.5, top_p: 0.9, top_k: 5, min_p: 0.1, repetition_penalty: 1.1, seed: 7, max_tokens: 9, reasoning_effort: "low", detail: "low" };
const VERSION_1 = [
  { chat: "c", id: "summary", title: "Hello", name: null, model: "eyes", last: "r", updated: 2 },
  { chat: "c", id: "q", parent: null, created: 1, role: "user", text: "Hello", images: [] },
  { chat: "c", id: "r", parent: "q", created: 2, role: "assistant", model: "eyes", text: "Hi", reasoning: "", ending: "stop", figures: {} },
  { chat: "c", id: "draft-text", value: "Unsent" },
];

/** Replaces the database, from a document of the same origin that does not hold it open. */
async function store(page, mock, version) {
  await page.goto(`${mock.url}/page/marked-license.txt`);
  await page.evaluate(async ([version, records, settings]) => {
    for (const [name, value] of Object.entries(settings)) localStorage.setItem(`tailrace.${name}`, value);
    sessionStorage.setItem("tailrace.key", "sesame");
    indexedDB.deleteDatabase("tailrace");
    const request = indexedDB.open("tailrace", version);
    request.onupgradeneeded = () => {
      const store = request.result.createObjectStore("records", { keyPath: ["chat", "id"] });
      store.createIndex("id", "id");
      for (const record of records) store.put(record);
    };
    await new Promise((resolve) => (request.onsuccess = resolve));
  }, [version, VERSION_1, SETTINGS]);
  await page.goto(`${mock.url}/#c`);
}

pageTest("version 1 of the settings and the chats opens whole, and a later version is left alone", async (page, mock) => {
  mock.key = "sesame";
  await store(page, mock, 1);
  await turns(page, ["Hello", "Hi"]);
  assert.equal(await draft(page), "Unsent");
  await giveImage(page, "paste");
  await exchange(page, mock, "More", "Yes");
  const [body] = mock.bodies;
  const sent = { ...body, system: body.messages[0].content, detail: body.messages[3].content[0].image_url.detail };
  assert.deepEqual(sent, { ...sent, ...SETTINGS });

  await store(page, mock, 2);
  await exchange(page, mock, "New", "Yes");
  assert.match(await page.locator("#unsaved").textContent(), /newer version/);
  assert.equal((await stored(page)).length, VERSION_1.length);
});

function blockStorage() {
  const get = () => {
    throw new DOMException("Access is denied for this document.", "SecurityError");
  };
  for (const name of ["localStorage", "sessionStorage"]) Object.defineProperty(window, name, { get });
  IDBFactory.prototype.open = get;
}

pageTest(
  "with storage blocked, chats last as long as the page, and it says so",
  async (page, mock) => {
    await page.getByLabel("Seed").fill("3");
    await exchange(page, mock, "A", "a");
    await page.locator("#reset").click();
    await page.getByRole("link", { name: "A" }).click();
    await turns(page, ["A", "a"]);
    assert.equal(mock.bodies[0].seed, 3);
    assert.match(await page.locator("#unsaved").textContent(), /does not let this page store/);
  },
  { before: (page) => page.addInitScript(blockStorage) },
);

pageTest("with storage full it says so, and saves the chat once another is deleted", async (page, mock) => {
  await exchange(page, mock, "Old", "a");
  await page.evaluate(() => {
    const { put, delete: remove } = IDBObjectStore.prototype;
    IDBObjectStore.prototype.put = () => {
      throw new DOMException("", "QuotaExceededError");
    };
    IDBObjectStore.prototype.delete = function (key) {
      IDBObjectStore.prototype.put = put;
      return remove.call(this, key);
    };
  });
  await page.locator("#reset").click();
  await exchange(page, mock, "New", "b");
  await page.locator("#unsaved", { hasText: "storage is full" }).waitFor();
  await deleteChat(page, "Old");
  await page.locator("#unsaved").waitFor({ state: "hidden" });
  await page.reload();
  await turns(page, ["New", "b"]);
});
