"""The part of cuda.py that goes through `tailrace serve`: a cold start, sampled streaming and many shapes."""

import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from server import COMPLETIONS, KERNEL_CACHES, MIB, Json, Server, serve
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# The longest comes first, while nothing has run. The others take different kernels.
FIRST_PROMPTS = [2000, 1, 7, 37, 100, 777]


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    """Bytes, then made-up words, so that every token of a random model has text to stream."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"Ġw{index}" for index in range(vocabulary - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def stream(server: Server, prompt_tokens: int, generated: int) -> tuple[float, float]:
    """Seconds to the first and to the last token of a sampled completion."""
    prompt = random.choices(range(256, 50_000), k=prompt_tokens)
    body = {"prompt": prompt, "max_tokens": generated, "temperature": 0.8, "top_p": 0.9, "ignore_eos": True}
    start = time.perf_counter()
    events = [(time.perf_counter() - start, chunk) for chunk in server.stream(COMPLETIONS, body)]
    assert events[-1][1]["choices"][0]["finish_reason"] == "length", events[-1]
    return events[0][0], events[-1][0]


def distinct_shapes(server: Server) -> Json:
    """Every prompt length up to 1,000, from ever more clients. A failed request raises."""
    lengths, arrays = random.sample(range(1, 1001), k=1000), []
    for fifth, clients in enumerate([1, 3, 8, 32, 32]):
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(lambda length: stream(server, length, 1 + length % 7), lengths[fifth::5]))
        arrays.append(sum(server.metric(f"memory_{kind}_bytes") for kind in ("active", "pooled")) // MIB)
    return {"answered": len(lengths), "MiB after each fifth": arrays, "healthy": server.is_ready()}


def measure(binary: Path, checkpoint: Path, prompt_tokens: int, generated: int) -> Json:
    write_tokenizer(checkpoint, json.loads((checkpoint / "config.json").read_text())["vocab_size"])
    with tempfile.TemporaryDirectory() as empty:
        cold = dict.fromkeys(KERNEL_CACHES, empty)
        start = time.perf_counter()
        with serve(binary, checkpoint, "--prefix-cache-size 0", cold) as server:
            ready = time.perf_counter() - start
            first_tokens = [stream(server, length, 4)[0] for length in FIRST_PROMPTS]
            runs = [stream(server, prompt_tokens, generated) for _ in range(5)]
            return {
                "ready_s": ready,
                "first_prompt_s": first_tokens[0],
                "slowest_first_prompt_s": max(first_tokens),
                "decode_tokens_per_s": statistics.median((generated - 1) / (last - first) for first, last in runs),
                "shapes": distinct_shapes(server),
            }
