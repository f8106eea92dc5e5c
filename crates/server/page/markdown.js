// Markdown as DOM nodes, from marked's tokens. Models write maths, paths and code outside backticks, so wherever
// Markdown would swallow characters of those, the text stays as it was written.

import { copyButton, element } from "./dom.js";
import { Marked } from "./marked.js";

const LINK_SCHEMES = ["http:", "https:", "mailto:"];
/** After one of these, a star is an operator or a wildcard: 2*3*4, (a+b)*c, x**2, a.*b. */
const OPERAND = /[A-Za-z0-9)\]}./\\^=]/;

const literal = (match) => Boolean(match) && { type: "text", raw: match[0], text: match[0] };

// A tokenizer that gives `undefined` is off, and one that gives `false` leaves the text to marked's own.
const marked = new Marked({
  tokenizer: {
    html: () => undefined,
    tag: () => undefined,
    def: () => undefined,
    del: (source) => (source.startsWith("~~") ? false : undefined),
    emStrong: (source, _masked, before = "") => literal((OPERAND.test(before) && /^\*+/.exec(source)) || /^__\w+/.exec(source)),
  },
});

export function markdown(text) {
  try {
    return render(marked.lexer(text));
  } catch {
    // Thousands of nested quotes or lists overflow the stack.
    return [element("p", {}, [text])];
  }
}

/** A token with no entry here is shown as it was written. That keeps the backslash of an escape, as in C:\_me\*.txt. */
const NODES = {
  space: () => [],
  paragraph: ({ tokens }) => element("p", {}, render(tokens)),
  text: ({ tokens, raw }) => (tokens ? element("p", {}, render(tokens)) : raw),
  heading: ({ depth, tokens }) => element(`h${depth}`, {}, render(tokens)),
  blockquote: ({ tokens }) => element("blockquote", {}, render(tokens)),
  hr: () => element("hr"),
  strong: ({ tokens }) => element("strong", {}, render(tokens)),
  em: ({ tokens }) => element("em", {}, render(tokens)),
  del: ({ tokens }) => element("del", {}, render(tokens)),
  codespan: ({ text }) => element("code", {}, [text]),
  checkbox: ({ checked }) => element("input", { type: "checkbox", checked, disabled: true }),
  // Loading an image would tell its host what the model chose to put in the address.
  image: link,
  link,
  code,
  list,
  table,
};

const render = (tokens) => tokens.flatMap((token) => NODES[token.type]?.(token) ?? token.raw);

function link({ href: address, tokens }) {
  if (!URL.canParse(address)) return null;
  const { protocol, href } = new URL(address);
  if (!LINK_SCHEMES.includes(protocol)) return null;
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, tokens?.length ? render(tokens) : [href]);
}

function code({ lang, text }) {
  const title = element("div", {}, [element("span", {}, [lang || "text"]), copyButton(() => text)]);
  return element("div", { className: "code" }, [title, element("pre", {}, [element("code", {}, [text])])]);
}

function list({ ordered, start, items }) {
  const item = ({ raw, tokens }) => {
    // Markdown counts by itself, which is wanted for "1. 1. 1." but would falsify a list of years.
    const value = parseInt(raw);
    return element("li", ordered && value !== start ? { value } : {}, render(tokens));
  };
  return ordered ? element("ol", { start }, items.map(item)) : element("ul", {}, items.map(item));
}

function table({ raw, header, rows }) {
  // Cells beyond the header's would be dropped.
  const width = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/).length;
  if (raw.split("\n").some((line) => width(line) > header.length)) return element("p", {}, [raw.trim()]);
  const row = (tag, cells) => element("tr", {}, cells.map(({ align, tokens }) => element(tag, { className: align ?? "" }, render(tokens))));
  return element("div", { className: "table" }, [element("table", {}, [row("th", header), ...rows.map((cells) => row("td", cells))])]);
}
