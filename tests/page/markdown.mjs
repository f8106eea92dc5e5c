// How replies are shown, for replies that no small model would write on demand.

import assert from "node:assert/strict";

import { exchange, pageTest, PHONE } from "./browser.mjs";
import { event } from "./mock.mjs";

const SAMPLE = `## Sorting
Use **merge sort** for a *stable* order, in \`O(n * log n)\`; see [the notes](https://example.com/a_(b)).

3. Split \`my_list\` in two
   - snake_case_name and 2 * 3 * 4 stay as they are
4. Merge

\`\`\`python
def merge(a, b):
    return sorted(a + b)  # **not bold**, and a line that is long enough to need scrolling
\`\`\`

| Sort | Worst case |
|---|--:|
| merge | n log n |

> Measure first.`;

pageTest("Markdown and folded reasoning, in both schemes and on a phone", async (page, mock) => {
  const reply = await exchange(page, mock, "How do I sort a list?", SAMPLE, { reasoning: "Stability matters here." });
  for (const [selector, texts] of Object.entries({
    h2: ["Sorting"],
    strong: ["merge sort"],
    em: ["stable"],
    "p code": ["O(n * log n)", "my_list"],
    'a[href="https://example.com/a_(b)"]': ["the notes"],
    'ol[start="3"] > li > ul > li': ["snake_case_name and 2 * 3 * 4 stay as they are"],
    pre: [SAMPLE.match(/def.*scrolling/s)[0]],
    ".right": ["Worst case", "n log n"],
    blockquote: ["Measure first."],
  })) {
    assert.deepEqual(await reply.locator(selector).allTextContents(), texts);
  }
  assert.ok(await reply.locator(".reasoning").isHidden());
  await reply.locator("summary").click();
  assert.ok(await reply.getByText("Stability matters here.").isVisible());

  await page.screenshot({ path: "light.png" });
  await page.emulateMedia({ colorScheme: "dark" });
  await page.screenshot({ path: "dark.png" });
  await page.setViewportSize(PHONE);
  await page.screenshot({ path: "narrow.png" });
  assert.ok(await page.evaluate(() => [...document.querySelectorAll("html, #scroller")].every((box) => box.scrollWidth <= 360)));
  await page.locator("#toggle-panel").click();
  assert.ok(await page.getByLabel("Temperature").isVisible());
  await page.screenshot({ path: "narrow-settings.png" });
  await page.locator("#toggle-chats").click();
  await page.screenshot({ path: "narrow-chats.png" });
  await page.keyboard.press("Escape");

  await exchange(page, mock, "Go on", "Yes.");
  assert.deepEqual(mock.bodies[1].messages[1], { role: "assistant", content: SAMPLE, reasoning_content: "Stability matters here." });
});

pageTest("maths, paths and code lose no characters, and real emphasis still works", async (page) => {
  const shown = (texts, selector) =>
    page.evaluate(async ([texts, selector]) => {
      const { markdown } = await import("./page/markdown.js");
      return texts.map((text) => {
        const holder = document.createElement("div");
        holder.append(...markdown(text));
        return [...holder.querySelectorAll(selector)].map((node) => node.href ?? (node.value || node.textContent)).join();
      });
    }, [texts, selector]);
  const literal = String.raw`2*3*4 = 24
    x**2 + y**2
    (a+b)*(c+d)*(e+f)
    a[i]*b[j]*c
    __init__ and __main__, or self.__dict__
    C:\Users\_me\*.txt and \\host\share\
    src/**/*.js or lib/**/*.ts, *.txt and *.md
    foo.*bar.*baz
    f(*args, **kwargs)
    \(a_1 + b_1\) and \[x\]
    ~5 to 10~ in ~/a and ~/b
    Vec<Box<T>> &amp; a<b>c
    table[i](x)
    [1]: https://example.com/source`.split(/\n +/);
  literal.push("dir\\\nnext", "| a | b |\n|---|---|\n| x || y | z |");
  assert.deepEqual(await shown(literal, "p"), literal);

  const links = ["https://example.com/a_(b)", "(see https://example.com/a_(b)).", "[x](https://example.com/a_(b))"];
  assert.deepEqual(await shown(links, "a"), links.map(() => "https://example.com/a_(b)"));
  const stressed = ["**a**: b", "(*a*)", "这是**a**内容", "b: _a_", "**a**nd", "- **a**", "~~a~~", "**a** and 2*3*4"];
  assert.deepEqual(await shown(stressed, "strong, em, del"), stressed.map(() => "a"));
  assert.deepEqual(await shown(["1999. a\n2005. b"], "li[value]"), ["2005"]);
});

pageTest("markup stays text, wherever it comes from", async (page, mock) => {
  const lines = [
    "<script>document.title = 'changed'</script>",
    "<img src=x onerror=\"document.title = 'changed'\"><iframe src=/version></iframe><style>*{display:none}</style>",
    "[a](javascript:void(0)) [b](JaVaScRiPt:void(0)) [c](data:text/html,hi) [d](/version) [e](\u0001javascript:void(0))",
    "&lt;b&gt; </p></div><h1>big</h1>",
  ];
  const text = lines.join("\n");
  const reply = await exchange(page, mock, text, text, { reasoning: text, ending: event({ error: { message: text } }) });
  for (const selector of [".user p", ".reasoning", ".answer p", ".error"]) {
    assert.deepEqual(await page.locator(selector).evaluate((node) => [node.textContent, node.children.length]), [text, 0]);
  }
  assert.equal(await page.locator("nav a *").count(), 0);
  await exchange(page, mock, "Go on", '![secret](https://example.com/pixel.png) [x](https://example.com/"onclick="y)\n```<b>\n</code><b>');
  assert.equal(await reply.locator("img, b, [onclick]").count(), 0);
  assert.deepEqual(await reply.locator("a[rel~=noreferrer]").allTextContents(), ["secret", "x"]);
  assert.equal(await page.title(), "tailrace");
});

pageTest("floods and seeded noise make only harmless elements", async (page) => {
  const found = await page.evaluate(async () => {
    const { markdown } = await import("./page/markdown.js");
    const pieces = ["*", "**a ", "_", "`", "```", "~~", "[", "](", ")", "![", "> ", "- ", "1. ", "# ", "|", "|-|\n", "\n", " ", "\\",
      "<", "https://a.test/", "javascript:", "a", "\r", "\u2028"];
    let seed = 1;
    const pick = () => pieces[(seed = (seed * 48271) % 2147483647) % pieces.length];
    const noise = Array.from({ length: 1000 }, () => Array.from({ length: 30 }, pick).join(""));
    const holder = document.createElement("div");
    for (const text of [...noise, ...pieces.map((piece) => piece.repeat(3000))]) holder.append(...markdown(text));
    const all = [...holder.querySelectorAll("*")];
    return [...new Set(all.flatMap((node) => [node.localName, node.protocol ?? "p", ...node.getAttributeNames()]))];
  });
  const harmless = "p a https: em strong del code pre div span button blockquote ul ol li hr h1 h2 table tr th td " +
    "class href title target rel type start value";
  assert.deepEqual(found.filter((name) => !harmless.split(" ").includes(name)), []);
  assert.ok(found.length > 20);
});
