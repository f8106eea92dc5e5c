"""Ollama's Python client."""

import math
import unittest
from typing import Any

import ollama
from scenario import ADA, BIOGRAPHY, DEGREES, EMBEDDER, KEY, MAX_TOKENS, MODEL, QUESTION, REPORT, URL, Person

client = ollama.Client(host=URL, headers={"authorization": f"Bearer {KEY}"})
SETTINGS: dict[str, Any] = {"model": MODEL, "options": {"num_predict": MAX_TOKENS, "num_ctx": 4096}}


def get_weather(city: str) -> str:
    """Get the current weather in a city"""
    return REPORT if city == "Paris" else "unknown"


class Ollama(unittest.TestCase):
    def test_streamed_round_trip(self) -> None:
        messages: list[Any] = [{"role": "user", "content": QUESTION}]
        parts = list(client.chat(messages=messages, tools=[get_weather], stream=True, **SETTINGS))
        [asking] = [part.message for part in parts if part.message.tool_calls]
        [call] = asking.tool_calls or []
        self.assertEqual((parts[-1].done, parts[-1].done_reason), (True, "stop"))

        result = {"role": "tool", "tool_name": call.function.name, "content": get_weather(**call.function.arguments)}
        answer = client.chat(messages=[*messages, asking, result], tools=[get_weather], **SETTINGS)
        self.assertIn(DEGREES, answer.message.content or "")

    def test_typed_answer_and_its_context(self) -> None:
        first = client.generate(prompt=BIOGRAPHY, format=Person.model_json_schema(), **SETTINGS)
        self.assertEqual(Person.model_validate_json(first.response or ""), ADA)
        second = client.generate(prompt="Her age?", format={"type": "integer"}, context=first.context, **SETTINGS)
        self.assertEqual(int(second.response or ""), ADA.age)

    def test_embeddings(self) -> None:
        cat, kitten, tax = client.embed(
            EMBEDDER, ["A cat sleeps.", "A kitten naps.", "Taxes are due. " * 200]
        ).embeddings
        self.assertAlmostEqual(math.hypot(*cat), 1, places=4)
        self.assertLess(math.dist(cat, kitten) + 0.2, math.dist(cat, tax))
        self.assertLess(math.dist(client.embeddings(EMBEDDER, "A cat sleeps.").embedding, cat), 0.05)
        self.assertIn(f"{EMBEDDER}:latest", [model.model for model in client.ps().models])

    def test_models(self) -> None:
        chat, embedder = [model.model or "" for model in client.list().models]
        self.assertEqual(client.show(embedder).capabilities, ["embedding"])
        self.assertIn("tools", client.show(chat).capabilities or [])
        self.assertEqual([step.status for step in client.pull(chat, stream=True)], ["success"])

    def test_errors_are_the_clients_own(self) -> None:
        with self.assertRaisesRegex(ollama.ResponseError, r"^the API key is wrong \(status code: 401\)"):
            ollama.Client(host=URL, headers={"authorization": "Bearer wrong"}).list()
        with self.assertRaisesRegex(ollama.ResponseError, "--add-model"):
            client.pull("llama3")
