"""The soak's less common options and routes."""

import json
import random
import re

from server import CHAT, COMPLETIONS, Json, Server
from soak_histories import PARAMETERS, RESPONSES, words
from soak_usual import chat, expect_refusal


def rare_options(server: Server, chance: random.Random) -> None:
    options: Json = {"logit_bias": [], "stop": [], "repeat_penalty": 1.1, "min_tokens": 4, "max_tokens": 6}
    options |= {"include_stop_str_in_output": True, "skip_special_tokens": False}
    assert server.post(CHAT, chat(chance) | options)["usage"]["completion_tokens"] >= 4


def grammar(server: Server, chance: random.Random) -> None:
    source = chance.choice(['root ::= "yes" | "no"', 'start: "yes" | "no"'])
    reply = server.post(CHAT, chat(chance) | {"grammar": source, "max_tokens": 8})
    assert reply["choices"][0]["message"]["content"] in ("yes", "no"), reply


def forced_call(server: Server, chance: random.Random) -> None:
    def forcing(parameters: Json) -> Json:
        function = {"name": "read", "parameters": parameters}
        forms: list[Json] = [
            {"tools": [{"type": "function", "function": function}], "tool_choice": "required"},
            {"functions": [function], "function_call": {"name": "read"}},
        ]
        return chat(chance) | chance.choice(forms) | {"max_tokens": 3}

    expect_refusal(server, CHAT, forcing({"type": "array"}), "object")
    reply = server.post(CHAT, forcing(chance.choice([PARAMETERS, PARAMETERS | {"required": ["undeclared"]}])))
    assert not reply["choices"][0]["message"]["content"], reply


def loose_schema(server: Server, chance: random.Random) -> None:
    loose: list[tuple[str, Json]] = [
        ("uniqueItems", {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}),
        ("not", {"type": "string", "not": {"const": "a"}}),
        ("pattern", {"type": "string", "pattern": "^(?!a).+$"}),
        ("oneOf", {"oneOf": [{"type": "string", "minLength": 2}, {"type": "string", "maxLength": 4}]}),
    ]
    keyword, value = chance.choice(loose)
    properties = {"path": {"type": "string", "format": "path"}, "value": value}
    schema = {"type": "object", "properties": properties, "propertyNames": {"type": "string"}}

    def asking(strict: bool) -> Json:
        form = {"type": "json_schema", "json_schema": {"name": "loose", "schema": schema, "strict": strict}}
        return chat(chance) | {"response_format": form, "max_tokens": 4}

    expect_refusal(server, CHAT, asking(strict=True), keyword)
    with server.open(CHAT, asking(strict=False)) as response:
        assert response.headers["x-tailrace-unenforced"] == f"#/properties/value/{keyword}", response.headers.items()
        assert re.match(r"\s*{", json.load(response)["choices"][0]["message"]["content"])


def other_routes(server: Server, chance: random.Random) -> None:
    assert server.post(f"{RESPONSES}/input_tokens", {"input": words(chance)})["input_tokens"]
    for route, key in ("/tokenizer_info", "eos_token"), ("/v1/models", "data"):
        with server.open(route) as response:
            assert json.load(response)[key]
    # The soak's model has no tokens for it.
    expect_refusal(server, COMPLETIONS, {"prompt": "def", "suffix": "return"}, "fill")
    expect_refusal(server, "/infill", {"input_prefix": "def", "input_suffix": "return"}, "fill")
