#!/usr/bin/env python3
"""Keep a server busy with everyday and extreme requests, and report what went wrong and its memory.

It exits non-zero on a 5xx, a lost stream, a wrong reply or refusal, a request that never ends, or resident memory over
the limit.
"""

import argparse
import json
import random
import resource
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path

import soak_grammars as grammars
import soak_histories as histories
import soak_images as images
import soak_large as large
import soak_options as options
import soak_usual as usual
from server import MIB, RELEASE_BINARY, Refused, Server, serve

Kind = Callable[[Server, random.Random], None]

TOLD_TO_WAIT = "told to wait"
# The costly kinds are rare, so that two cores still get through thousands of requests.
WEIGHTS: dict[Kind, int] = {
    usual.whole_text: 20,
    usual.streamed_text: 20,
    usual.image: 20,
    usual.schema: 20,
    usual.bad_input: 20,
    usual.hang_up: 20,
    grammars.deep_schema: 4,
    grammars.wide_schema: 4,
    grammars.cyclic_schema: 4,
    grammars.long_pattern: 2,
    grammars.many_choices: 4,
    histories.chat_history: 4,
    histories.responses_history: 4,
    histories.messages_history: 4,
    histories.half_an_emoji: 4,
    options.rare_options: 4,
    options.grammar: 4,
    options.forced_call: 4,
    options.loose_schema: 4,
    options.other_routes: 4,
    images.image_format: 4,
    images.abandoned_images: 1,
    large.compressed: 4,
    large.too_long: 4,
    large.truncated_history: 2,
    large.distinct_words: 2,
    large.scored_prompts: 1,
    large.many_replies: 1,
    large.idle_connections: 1,
}
# Some of these take a minute of both cores, so one more client sends each of them once.
ONCE: list[Kind] = [
    images.huge_photo,
    images.seventeen_images,
    images.image_from_a_tool,
    images.hundred_images,
    large.long_scored_prompts,
]


def outcome(kind: Kind, server: Server, chance: random.Random) -> str:
    try:
        kind(server, chance)
    except grammars.TooMuch:
        return f"{kind.__name__}, refused"
    except (AssertionError, HTTPException, LookupError, OSError, Refused, ValueError, StopIteration) as error:
        if isinstance(error, Refused) and error.status == 429:
            time.sleep(1)
            return TOLD_TO_WAIT
        return f"FAILED {kind.__name__}: {error!r:.300}"
    return kind.__name__


def client(server: Server, seed: int, deadline: float) -> Counter[str]:
    chance, counts = random.Random(seed), Counter[str]()
    while time.monotonic() < deadline:
        [kind] = chance.choices(list(WEIGHTS), list(WEIGHTS.values()))
        counts[outcome(kind, server, chance)] += 1
    return counts


def heavy_client(server: Server) -> Counter[str]:
    chance, counts = random.Random(0), Counter[str]()
    for kind in ONCE:
        while (result := outcome(kind, server, chance)) == TOLD_TO_WAIT:
            counts[result] += 1
        counts[result] += 1
    return counts


def server_errors(server: Server) -> list[str]:
    """The server's own count, which includes requests whose client hung up. /health is 503 while it loads."""
    with server.open("/metrics") as response:
        lines = response.read().decode().splitlines()
    return [line for line in lines if 'status="5' in line and 'route="/health"' not in line]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tailrace", type=Path, default=RELEASE_BINARY)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--flags", default="--quantize 4 --memory-limit 700MiB --speculate auto")
    parser.add_argument("--minutes", type=int, default=20)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--show-log", action="store_true", help="in place of a pipe that nobody reads")
    args = parser.parse_args()
    # The server starts under the usual limit on open files, which the idle connections pass.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most_files))
    running = serve(args.tailrace, args.model, args.flags, stalled_log=not args.show_log)
    with running as server, ThreadPoolExecutor(args.clients + 1) as pool:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        deadline = time.monotonic() + 60 * args.minutes
        clients = [pool.submit(client, server, seed, deadline) for seed in range(args.clients)]
        clients.append(pool.submit(heavy_client, server))
        by_minute = []
        for _ in range(args.minutes):
            time.sleep(60)
            by_minute.append(round(server.resident_bytes() / MIB))
        counts = sum((finished.result() for finished in clients), Counter[str]())
        # Printed first, since the rest needs a server that is still up.
        print(json.dumps({"requests": counts}, sort_keys=True), flush=True)
        time.sleep(2)
        left, errors = server.metric("requests_running") + server.metric("requests_waiting"), server_errors(server)
        peak, limit = server.peak_resident_bytes(), server.metric("memory_limit_bytes")
        memory = {"MiB by minute": by_minute, "peak MiB": round(peak / MIB), "limit MiB": round(limit / MIB)}
        print(json.dumps({"5xx": errors, "left running": left} | memory))
    raise SystemExit(bool(left or errors) or peak > limit or any(kind.startswith("FAILED") for kind in counts))


if __name__ == "__main__":
    main()
