"""OpenAI's Agents SDK, which leaves the history to the server."""

import unittest
from typing import Any

import agents
import openai
from scenario import DEGREES, KEY, MAX_TOKENS, MODEL, PURPOSE, QUESTION, REPORT, URL


@agents.function_tool(description_override=PURPOSE)
def get_weather(city: str) -> str:
    return REPORT if city == "Paris" else "unknown"


class Agents(unittest.TestCase):
    def test_a_run_sends_only_what_is_new(self) -> None:
        agents.set_tracing_disabled(True)
        server: dict[str, Any] = {"base_url": f"{URL}/v1", "api_key": KEY, "max_retries": 0}
        agent = agents.Agent(
            name="forecaster",
            model=agents.OpenAIResponsesModel(MODEL, openai.AsyncOpenAI(**server)),
            model_settings=agents.ModelSettings(max_tokens=MAX_TOKENS),
            tools=[get_weather],
        )
        result = agents.Runner.run_sync(agent, QUESTION, auto_previous_response_id=True)
        self.assertIn(DEGREES, result.final_output)

        stored = openai.OpenAI(**server).responses
        first, last = [response.response_id or "" for response in result.raw_responses]
        self.assertEqual(stored.retrieve(last).previous_response_id, first)
        items = [item.type for item in stored.input_items.list(last, order="asc", limit=2)]
        self.assertEqual(items, ["message", "function_call", "function_call_output"])

        stored.delete(last)
        with self.assertRaisesRegex(openai.BadRequestError, "has expired"):
            stored.create(model=MODEL, input="Thanks", previous_response_id=last)
