// Vercel's AI SDK.

import assert from "node:assert/strict";
import { test } from "node:test";

import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const tailrace = createOpenAICompatible({
  name: "tailrace",
  baseURL: `${process.env.TAILRACE_URL}/v1`,
  apiKey: process.env.TAILRACE_API_KEY,
  includeUsage: true,
  supportsStructuredOutputs: true,
});
const settings = { model: tailrace("local"), maxOutputTokens: 80, maxRetries: 0 };

test("a streamed tool round trip", async () => {
  const asked = [];
  const get_weather = tool({
    description: "Get the current weather in a city",
    inputSchema: z.object({ city: z.string() }),
    execute: ({ city }) => {
      asked.push(city);
      return { temperature_c: 37, sky: "sunny" };
    },
  });
  const prompt = "What is the weather in Paris?";
  const result = streamText({ ...settings, prompt, tools: { get_weather }, stopWhen: stepCountIs(2) });
  let text = "";
  for await (const piece of result.textStream) text += piece;
  assert.deepEqual(asked, ["Paris"]);
  assert.match(text, /^[^<{]*37/);
  assert.deepEqual((await result.steps).map((step) => step.finishReason), ["tool-calls", "stop"]);
  assert.ok((await result.usage).inputTokenDetails.cacheReadTokens > 0);
});

test("OpenAI's provider refers to an earlier reply by its id", async () => {
  const sent = [];
  const spy = (url, request) => sent.push(JSON.parse(request.body).input) && fetch(url, request);
  const model = createOpenAI({ baseURL: `${process.env.TAILRACE_URL}/v1`, apiKey: process.env.TAILRACE_API_KEY, fetch: spy })("local");
  const question = { role: "user", content: "Name one animal, in one word." };
  const first = await generateText({ ...settings, model, messages: [question] });
  const messages = [question, ...first.response.messages, { role: "user", content: "Repeat your answer." }];
  const second = streamText({ ...settings, model, messages });
  assert.match(await second.text, new RegExp(first.text.match(/\w+/g).at(-1), "i"));
  assert.deepEqual(sent[1].map((item) => item.role ?? item.type), ["user", "item_reference", "user"]);
});

test("a typed answer", async () => {
  const schema = z.object({ name: z.string(), age: z.number().int() });
  const prompt = "Ada is 36 years old. Give her name and age as JSON.";
  const { output } = await generateText({ ...settings, prompt, output: Output.object({ schema }) });
  assert.deepEqual(output, { name: "Ada", age: 36 });
});
