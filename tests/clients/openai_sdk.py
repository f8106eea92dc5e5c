"""OpenAI's SDK, on Chat Completions and the Responses API."""

import unittest
from typing import Any

import openai
from scenario import (
    ADA,
    BIOGRAPHY,
    DEGREES,
    KEY,
    MAX_TOKENS,
    MODEL,
    PARAMETERS,
    PARIS,
    PURPOSE,
    QUESTION,
    REPORT,
    TOOL,
    URL,
    Person,
    Place,
)

client = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0)
FUNCTION = {"name": TOOL, "description": PURPOSE, "parameters": PARAMETERS}
WEATHER: Any = {"type": "function", "function": FUNCTION}


def user(text: str) -> list[Any]:
    return [{"role": "user", "content": text}]


def complete(messages: list[Any], **fields: Any) -> Any:
    fields = {"model": MODEL, "max_tokens": MAX_TOKENS, **fields}
    return client.chat.completions.create(messages=messages, **fields).choices[0]


def places(message: Any) -> list[Place]:
    return [Place.model_validate_json(call.function.arguments) for call in message.tool_calls or []]


class ChatCompletions(unittest.TestCase):
    def test_streamed_round_trip(self) -> None:
        messages = user(QUESTION)
        tools = [openai.pydantic_function_tool(Place, name=TOOL, description=PURPOSE)]
        with client.chat.completions.stream(
            model=MODEL, messages=messages, tools=tools, max_tokens=MAX_TOKENS
        ) as stream:
            pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
            choice = stream.get_final_completion().choices[0]
        [call] = choice.message.tool_calls or []
        self.assertEqual((choice.finish_reason, call.function.name), ("tool_calls", TOOL))
        self.assertEqual(call.function.parsed_arguments, PARIS)
        self.assertGreater(len(pieces), 2)
        self.assertFalse(choice.message.content)

        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": REPORT}]
        answer = complete(messages, tools=tools)
        self.assertEqual(answer.finish_reason, "stop")
        self.assertIn(DEGREES, answer.message.content)

    def test_parallel_calls(self) -> None:
        messages = user("What is the weather in Paris and in Tokyo?")
        with client.chat.completions.stream(
            model=MODEL, messages=messages, tools=[WEATHER], max_tokens=MAX_TOKENS
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        self.assertEqual(places(message), [PARIS, Place(city="Tokyo")])
        self.assertEqual(len({call.id for call in message.tool_calls or []}), 2)
        self.assertEqual(places(complete(messages, tools=[WEATHER], parallel_tool_calls=False).message), [PARIS])

    def test_forced_calls(self) -> None:
        for choice in ["required", {"type": "function", "function": {"name": TOOL}}]:
            self.assertEqual(len(places(complete(user("Hello"), tools=[WEATHER], tool_choice=choice).message)), 1)

    def test_no_call_when_barred(self) -> None:
        message = complete(user(QUESTION), tools=[WEATHER], tool_choice="none", max_tokens=16).message
        self.assertIsNone(message.tool_calls)
        self.assertRegex(message.content, r"^[^<{]+$")

    def test_chat_goes_on_after_a_call_is_cut_short(self) -> None:
        cut = complete(user(QUESTION), tools=[WEATHER], max_tokens=12)
        self.assertEqual(cut.finish_reason, "length")
        self.assertFalse(cut.message.content)
        again = complete([*user(QUESTION), cut.message, *user(QUESTION)], tools=[WEATHER], tool_choice="required")
        self.assertEqual(places(again.message), [PARIS])

    def test_typed_answers(self) -> None:
        parsed = client.chat.completions.parse(
            model=MODEL, messages=user(BIOGRAPHY), response_format=Person, max_tokens=MAX_TOKENS
        )
        self.assertEqual(parsed.choices[0].message.parsed, ADA)
        loose = complete(user(BIOGRAPHY), response_format={"type": "json_object"})
        self.assertEqual(Person.model_validate_json(loose.message.content), ADA)
        for rule, pattern in [({"regex": "[0-9]{4}"}, r"^\d{4}$"), ({"choice": ["red", "blue"]}, "^(red|blue)$")]:
            self.assertRegex(complete(user("Hello"), extra_body={"structured_outputs": rule}).message.content, pattern)

    def test_errors_are_the_sdks_own(self) -> None:
        with self.assertRaises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        schema = {"name": "set", "schema": {"type": "array", "uniqueItems": True}, "strict": True}
        with self.assertRaisesRegex(openai.BadRequestError, "uniqueItems"):
            complete(user("Hello"), response_format={"type": "json_schema", "json_schema": schema})


class Responses(unittest.TestCase):
    def test_streamed_round_trip(self) -> None:
        items = user(QUESTION)
        fields: dict[str, Any] = {
            "model": MODEL,
            "tools": [{"type": "function", **FUNCTION}],
            "max_output_tokens": MAX_TOKENS,
        }
        with client.responses.stream(input=items, **fields) as stream:
            numbers = [event.sequence_number for event in stream]
            [call] = stream.get_final_response().output
        self.assertEqual(numbers, list(range(len(numbers))))
        assert call.type == "function_call"
        self.assertEqual((call.name, Place.model_validate_json(call.arguments)), (TOOL, PARIS))

        items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": REPORT}]
        with client.responses.stream(input=items, **fields) as stream:
            text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            answer = stream.get_final_response()
        self.assertEqual((answer.status, answer.output_text), ("completed", text))
        self.assertIn(DEGREES, text)

    def test_typed_answer(self) -> None:
        response = client.responses.parse(
            model=MODEL, input=BIOGRAPHY, text_format=Person, max_output_tokens=MAX_TOKENS
        )
        self.assertEqual(response.output_parsed, ADA)
