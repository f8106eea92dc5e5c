"""Peak resident memory under requests of a usual size, and of ten times that. Prints a Markdown table."""

import argparse
import base64
import io
import random
import string
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from server import CHAT, COMPLETIONS, MIB, RELEASE_BINARY, Json, Refused, Server, download, serve

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMALL = "--quantize 4 --memory-limit 300MiB"


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    flags: str
    usual: int
    send: Callable[[Server, int], object]


def words(count: int, rng: random.Random) -> str:
    """All different, which no tokenizer's cache can help with."""
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=9)) for _ in range(count))


def truncated_history(server: Server, megabytes: int) -> None:
    rng = random.Random(1)
    turns = [{"role": ("user", "assistant")[i % 2], "content": words(100, rng)} for i in range(megabytes * 970 + 1)]
    server.post(CHAT, {"messages": turns, "truncation": "auto", "max_tokens": 1})


def trimmed_text(server: Server, megabytes: int) -> None:
    """Hangs up once it is queued, since the prefill would take hours."""
    with server.open(COMPLETIONS, {"prompt": words(megabytes * 100_000, random.Random(1)), "stream": True}):
        pass


def counted_text(server: Server, megabytes: int) -> None:
    try:
        server.tokenize(words(megabytes * 100_000, random.Random(1)))
    except Refused as refusal:
        assert refusal.status == 400, refusal


def distinct_words(server: Server, prompts: int) -> None:
    rng = random.Random(1)
    for _ in range(prompts):
        server.tokenize(words(200, rng))


def photo(seed: int) -> Json:
    file = io.BytesIO()
    Image.frombytes("RGB", (16, 12), random.Random(seed).randbytes(576)).resize((640, 480)).save(file, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def photos(server: Server, count: int) -> None:
    """All at once, in full detail. They hang up after 30 s, since a CPU takes longer than that over each."""

    def ask(seed: int) -> None:
        body = {"messages": [{"role": "user", "content": [photo(seed)]}], "max_tokens": 1}
        try:
            with server.open(CHAT, body, timeout=30) as reply:
                reply.read()
        except TimeoutError:
            pass

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(ask, range(count)))


def echoed_logprobs(server: Server, prompts: int) -> None:
    rng = random.Random(1)
    batch = [rng.choices(range(100, 40_000), k=2000) for _ in range(prompts)]
    server.post(COMPLETIONS, {"prompt": batch, "echo": True, "logprobs": 10, "max_tokens": 0})


CASES = [
    Case('MB of history, with `"truncation": "auto"`', TEXT_MODEL, SMALL, 3, truncated_history),
    Case("MB of text, under `--max-kv-size`", TEXT_MODEL, f"{SMALL} --max-kv-size 1024", 3, trimmed_text),
    Case("MB of text, to `/tokenize`", TEXT_MODEL, SMALL, 3, counted_text),
    Case("prompts of 200 new words", TEXT_MODEL, SMALL, 500, distinct_words),
    Case("prompts of 2,000 tokens, with `echo` and `logprobs: 10`", TEXT_MODEL, SMALL, 3, echoed_logprobs),
    Case("different 640×480 JPEGs at once", VISION_MODEL, "--quantize 4 --memory-limit 700MiB", 10, photos),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=RELEASE_BINARY)
    binary = parser.parse_args().binary
    print("| requests | limit, MiB | peak, MiB | at ten times as many |\n|---|--:|--:|--:|")
    for case in CASES:
        with serve(binary, download(binary, case.model), case.flags) as server:
            peaks = []
            for size in (case.usual, 10 * case.usual):
                case.send(server, size)
                peaks.append(server.peak_resident_bytes() // MIB)
            limit = int(server.metric("memory_limit_bytes")) // MIB
        print(f"| {case.usual} {case.name} | {limit} | {peaks[0]} | {peaks[1]} |", flush=True)


if __name__ == "__main__":
    main()
