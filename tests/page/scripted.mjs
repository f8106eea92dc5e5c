// The tests that need no model. They share one process, and so one browser.

import { describe } from "node:test";

// Outside the suite, so that the browser outlasts it.
import "./browser.mjs";

// They spend most of their time waiting for the page's next poll.
describe("the page", { concurrency: 4 }, async () => {
  for (const file of ["./faults.mjs", "./chats.mjs", "./markdown.mjs"]) await import(file);
});
