"""What the prefix cache saves on a CPU: memory when streams share a prefix, and time after a restart."""

import argparse
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from server import MIB, RELEASE_BINARY, Server, download, serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFIX_TOKENS = 4000
STREAMS = 24


def tokens(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(100, 40_000), k=count)


def first_token_seconds(server: Server, prompt: list[int]) -> float:
    start = time.perf_counter()
    return server.token_times(prompt, 1)[0] - start


def shared_prefix(binary: Path, model: Path) -> None:
    prefix = tokens(PREFIX_TOKENS, 0)
    with serve(binary, model) as server, ThreadPoolExecutor(STREAMS) as pool:
        server.token_times(prefix, 1)
        before = server.resident_bytes()
        start = time.perf_counter()
        streams = list(pool.map(lambda seed: server.token_times(prefix + tokens(8, seed), 32), range(1, STREAMS + 1)))
        rate = sum(map(len, streams)) / (time.perf_counter() - start)
        more = (server.peak_resident_bytes() - before) / MIB
    print(f"{STREAMS} streams on a {PREFIX_TOKENS}-token prefix: {more:.0f} MiB more at the peak, {rate:.0f} tokens/s")


def restart(binary: Path, model: Path, repeats: int) -> None:
    prompt = tokens(PREFIX_TOKENS, 0)
    with tempfile.TemporaryDirectory() as folder:
        seconds = []
        for _ in range(1 + repeats):
            with serve(binary, model, f"--disk-cache {folder}") as server:
                seconds.append(first_token_seconds(server, prompt))
    cold = seconds[0]
    warm = statistics.median(seconds[1:])
    print(f"first token of {PREFIX_TOKENS}: {cold:.2f} s cold, {warm:.3f} s after a restart, {cold / warm:.0f}× faster")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=RELEASE_BINARY)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    model = download(args.binary, MODEL)
    shared_prefix(args.binary, model)
    restart(args.binary, model, args.repeats)


if __name__ == "__main__":
    main()
