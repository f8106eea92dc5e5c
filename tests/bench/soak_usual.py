"""The soak's everyday requests: text, images, a small schema, bad input and hang-ups."""

import base64
import json
import random
from contextlib import closing
from pathlib import Path

from conversations import PROSE
from server import CHAT, Json, Refused, Server

IMAGES = sorted((Path(__file__).parents[1] / "fixtures/images").glob("*.png"))
SCHEMA = {
    "type": "object",
    "properties": {"calm": {"type": "boolean"}, "colour": {"enum": ["red", "blue"]}},
    "required": ["calm", "colour"],
    "additionalProperties": False,
}


def chat(chance: random.Random, *parts: Json) -> Json:
    start = chance.randrange(len(PROSE) - 1000)
    text = {"type": "text", "text": PROSE[start : start + chance.randint(10, 600)]}
    return {"messages": [{"role": "user", "content": [*parts, text]}], "max_tokens": chance.randint(1, 32)}


def expect_refusal(server: Server, route: str, body: Json | bytes, words: str, encoding: str | None = None) -> None:
    try:
        server.post(route, body, encoding)
    except Refused as refusal:
        if refusal.status not in (400, 413) or words not in str(refusal):
            raise
    else:
        raise AssertionError(f"accepted, in place of {words!r}")


def whole_text(server: Server, chance: random.Random) -> None:
    body: Json = chat(chance) | {"n": chance.randint(1, 2)}
    reply = server.post(CHAT, body)["choices"][0]["message"]
    server.post(CHAT, body | {"messages": [*body["messages"], reply, {"role": "user", "content": "Go on."}]})


def streamed_text(server: Server, chance: random.Random) -> None:
    assert list(server.stream(CHAT, chat(chance) | {"presence_penalty": 0.5}))[-1]["choices"][0]["finish_reason"]


def image(server: Server, chance: random.Random) -> None:
    # The bytes after its end make each file a new one, to be decoded and cached.
    file = chance.choice(IMAGES).read_bytes() + chance.randbytes(8)
    url = "data:image/png;base64," + base64.b64encode(file).decode()
    server.post(CHAT, chat(chance, {"type": "image_url", "image_url": {"url": url, "detail": "low"}}))


def schema(server: Server, chance: random.Random) -> None:
    form = {"type": "json_schema", "json_schema": {"name": "mood", "schema": SCHEMA}}
    choice = server.post(CHAT, chat(chance) | {"response_format": form, "max_tokens": 60})["choices"][0]
    if choice["finish_reason"] != "length":
        answer = json.loads(choice["message"]["content"])
        assert len(answer) == 2 and isinstance(answer["calm"], bool) and answer["colour"] in ("red", "blue"), answer


def bad_input(server: Server, chance: random.Random) -> None:
    bodies: list[Json | bytes] = [
        json.dumps(chat(chance)).encode()[:-5],
        chance.randbytes(200),
        chat(chance) | {"top_logprobs": 900_000, "logprobs": True},
        chat(chance) | {"logit_bias": {"99999999": 1}},
        chat(chance, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}),
        chat(chance, {"type": "text", "text": PROSE}),
    ]
    expect_refusal(server, CHAT, chance.choice(bodies), "400: ")


def hang_up(server: Server, chance: random.Random) -> None:
    with closing(server.stream(CHAT, chat(chance) | {"max_tokens": 2000, "ignore_eos": True})) as chunks:
        for _ in range(chance.randint(1, 5)):
            next(chunks)
