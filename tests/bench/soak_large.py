"""The soak's large requests: those that take the server's memory, queue or sockets."""

import gzip
import json
import random
import socket
import threading
from contextlib import ExitStack

from conversations import PROSE
from server import CHAT, COMPLETIONS, MIB, Json, Server
from soak_histories import MESSAGES, RESPONSES
from soak_usual import chat, expect_refusal

# Past the limit on a body only once it is decoded.
BOMB = gzip.compress(b" " * 300 * MIB)
ONE_CROWD_AT_A_TIME = threading.Lock()


def compressed(server: Server, chance: random.Random) -> None:
    if chance.random() < 0.1:
        expect_refusal(server, CHAT, BOMB, "request_too_large", "gzip")
    else:
        assert server.post(CHAT, gzip.compress(json.dumps(chat(chance)).encode()), "gzip")["choices"]


def too_long(server: Server, chance: random.Random) -> None:
    text = PROSE * chance.choice([1, 5, 15])
    messages = [{"role": "user", "content": text}]
    requests: list[tuple[str, Json, str]] = [
        (CHAT, {"messages": messages}, "maximum context length is"),
        (COMPLETIONS, {"prompt": text}, "maximum context length is"),
        (RESPONSES, {"input": text}, "maximum context length is"),
        (MESSAGES, {"messages": messages, "max_tokens": 8}, "prompt is too long"),
    ]
    expect_refusal(server, *chance.choice(requests))


def truncated_history(server: Server, chance: random.Random) -> None:
    """Up to 10 MB. No old turn fits, so the work is in dropping them and not in a long prefill."""
    old = [{"role": "user", "content": PROSE[:100_000]}, {"role": "assistant", "content": "Go on."}]
    body, turns = chat(chance), chance.choice([2, 20, 100])
    reply = server.post(CHAT, body | {"messages": old * turns + body["messages"], "truncation": "auto"})
    assert reply["usage"]["prompt_tokens_details"]["dropped_messages"] == 2 * turns, reply["usage"]


def distinct_words(server: Server, chance: random.Random) -> None:
    """A tokenizer caches each word that it has not seen."""
    count = chance.choice([200, 2_000, 20_000])
    assert len(server.tokenize(chance.randbytes(4 * count).hex(" ", 4))) > count


def scored_prompts(server: Server, chance: random.Random, shape: tuple[int, int] | None = None) -> None:
    count, length = shape or chance.choice([(1, 1500), (4, 300), (32, 40)])
    prompts = [chance.choices(range(100, 30_000), k=length) for _ in range(count)]
    reply = server.post(COMPLETIONS, {"prompt": prompts, "echo": True, "logprobs": 10, "max_tokens": 1})
    assert [len(choice["logprobs"]["token_logprobs"]) for choice in reply["choices"]] == [length + 1] * count


def long_scored_prompts(server: Server, chance: random.Random) -> None:
    scored_prompts(server, chance, (32, 2000))


def many_replies(server: Server, chance: random.Random) -> None:
    count = chance.choice([16, 64, 256])
    assert len(server.post(CHAT, chat(chance) | {"n": count, "max_tokens": 2})["choices"]) == count


def idle_connections(server: Server, chance: random.Random) -> None:
    with ONE_CROWD_AT_A_TIME, ExitStack() as crowd:
        for _ in range(1050):
            connection = crowd.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            connection.sendall(chance.choice([b"", b"POST /v1/chat/comp"]))
        assert server.is_ready()
