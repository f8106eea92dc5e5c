"""The soak's images: each format, the largest size, and more of them than the server takes or can hold at once."""

import base64
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from server import CHAT, Json, Server
from soak_histories import MESSAGES
from soak_usual import chat, expect_refusal

FILES = sorted((Path(__file__).parents[1] / "fixtures/files").iterdir())


def jpeg(chance: random.Random, width: int = 640, height: int = 480) -> bytes:
    """Flat grey blocks, in a pattern that no cache has seen. Each is four bits: two codes around a step in its level."""

    def segment(marker: int, *data: int) -> bytes:
        return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + bytes(data)

    # The second block of a pair undoes the first one's step, in each of the three channels.
    pairs = [bytes.fromhex(f"{2 * step}" * 3 + f"{6 - 2 * step}" * 3) for step in range(4)]
    blocks = b"".join(chance.choices(pairs, k=64)) * (width * height // (2 * 64 * 64) + 1)
    levels = segment(0xDB, 0, *[200] * 64)
    frame = segment(0xC0, *struct.pack(">BHH", 8, height, width), 3, 1, 0x11, 0, 2, 0x11, 0, 3, 0x11, 0)
    codes = segment(0xC4, 0x00, 1, *[0] * 15, 2) + segment(0xC4, 0x10, 1, *[0] * 15, 0)
    scan = segment(0xDA, 3, 1, 0, 2, 0, 3, 0, 0, 63, 0)
    return b"\xff\xd8" + levels + frame + codes + scan + blocks + b"\xff\xd9"


def part(file: bytes, detail: str = "low") -> Json:
    url = "data:application/octet-stream;base64," + base64.b64encode(file).decode()
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def image_format(server: Server, chance: random.Random) -> None:
    # The bytes after its end make each file a new one.
    assert server.post(CHAT, chat(chance, part(chance.choice(FILES).read_bytes() + chance.randbytes(8))))["choices"]
    expect_refusal(server, CHAT, chat(chance, part(b"\0\0\0\x18ftypavif\0\0\0\0mif1avif")), "AVIF")


def abandoned_images(server: Server, chance: random.Random) -> None:
    """A burst in full detail would take minutes to encode, so each request hangs up once it is queued."""

    def queue(body: Json) -> None:
        with server.open(CHAT, body | {"stream": True}):
            pass

    burst = [chat(chance, part(jpeg(chance), "high")) for _ in range(chance.randint(4, 16))]
    with ThreadPoolExecutor(len(burst)) as pool:
        list(pool.map(queue, burst))


def hundred_images(server: Server, chance: random.Random) -> None:
    burst = [chat(chance, part(jpeg(chance))) | {"max_tokens": 1} for _ in range(100)]
    with ThreadPoolExecutor(len(burst)) as pool:
        assert all(reply["choices"] for reply in pool.map(lambda body: server.post(CHAT, body), burst))


def huge_photo(server: Server, chance: random.Random) -> None:
    assert server.post(CHAT, chat(chance, part(jpeg(chance, 12_000, 9_000))))["choices"]


def seventeen_images(server: Server, chance: random.Random) -> None:
    body = chat(chance, *[part(jpeg(chance))] * 17)
    expect_refusal(server, CHAT, body, "max_images")
    assert server.post(CHAT, body | {"truncation": "auto"})["choices"]


def image_from_a_tool(server: Server, chance: random.Random) -> None:
    source = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(jpeg(chance, 64, 64)).decode()}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "image", "source": source}]}
    messages = [
        {"role": "user", "content": "What is on the screen?"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "screenshot", "input": {}}]},
        {"role": "user", "content": [result]},
    ]
    assert server.post(MESSAGES, {"messages": messages, "max_tokens": 4})["stop_reason"]
