"""The soak's schemas, patterns and choices, up to the limit on their size. Each gets a reply that fits, or a 400."""

import json
import random
import re

from server import CHAT, Json, Refused, Server
from soak_usual import chat


class TooMuch(Exception):
    """The server would not enforce it, which is allowed."""


def constrained(server: Server, chance: random.Random, constraint: Json) -> tuple[str, bool]:
    """The reply, and whether it is whole."""
    try:
        choice = server.post(CHAT, chat(chance) | constraint | {"max_tokens": 16})["choices"][0]
    except Refused as refusal:
        if refusal.status == 400:
            raise TooMuch from refusal
        raise
    return choice["message"]["content"] or "", choice["finish_reason"] != "length"


def expect_object(server: Server, chance: random.Random, schema: Json, names: set[str]) -> None:
    form = {"type": "json_schema", "json_schema": {"name": "large", "schema": schema, "strict": chance.random() < 0.5}}
    text, whole = constrained(server, chance, {"response_format": form})
    assert text.lstrip()[:1] == "{", text
    assert not whole or set(json.loads(text)) <= names, text


def record(properties: Json, required: bool) -> Json:
    names = list(properties) if required else []
    return {"type": "object", "properties": properties, "required": names, "additionalProperties": False}


def link(index: int) -> Json:
    return {"$ref": f"#/$defs/d{index}"}


def deep_schema(server: Server, chance: random.Random) -> None:
    depth, required = chance.choice([20, 250, 1500]) + chance.randrange(100), chance.random() < 0.5
    chain = {f"d{index}": record({"next": link(index + 1)}, required) for index in range(depth)}
    expect_object(server, chance, link(0) | {"$defs": chain | {f"d{depth}": {"type": "null"}}}, {"next"})


def wide_schema(server: Server, chance: random.Random) -> None:
    kinds = [{"type": "boolean"}, {"type": "integer"}, {"type": "string", "maxLength": 8}, {"enum": ["a", "b"]}]
    width = chance.choice([50, 510, 5000]) + chance.randrange(100)
    properties = {f"p{index}": chance.choice(kinds) for index in range(width)}
    expect_object(server, chance, record(properties, chance.random() < 0.3), set(properties))


def cyclic_schema(server: Server, chance: random.Random) -> None:
    """Some cycles pass through an object. Others never read a character, and some cannot end."""
    size = chance.choice([1, 5, 200])

    def definition() -> Json:
        first, second = link(chance.randrange(size)), link(chance.randrange(size))
        pair = record({"left": first, "right": second}, chance.random() < 0.2)
        return chance.choice([pair, pair, pair, first, {"anyOf": [first, pair]}, {"allOf": [first, second]}])

    schema = record({"root": link(0)}, True) | {"$defs": {f"d{index}": definition() for index in range(size)}}
    expect_object(server, chance, schema, {"root"})


def long_pattern(server: Server, chance: random.Random) -> None:
    count = chance.choice([5, 200, 20_000])
    patterns = ["(" * count + "a" + ")" * count, "[ab]?" * count + "a", f"(a|b)*a(a|b){{{count}}}", "(a+)+" * count]
    text, _ = constrained(server, chance, {"structured_outputs": {"regex": chance.choice(patterns)}})
    assert re.fullmatch("[ab]+", text), text


def many_choices(server: Server, chance: random.Random) -> None:
    labels = [chance.randbytes(4).hex() for _ in range(chance.choice([100, 2000, 15_000]))]
    text, _ = constrained(server, chance, {"structured_outputs": {"choice": labels}})
    assert text in labels, text
