#!/usr/bin/env python3
"""Measure what `--kv-bits 8` costs and saves: perplexity, the tokens that fit in one memory limit, and decode speed.

Prints a Markdown table. The text is Python's own language reference, unless a file is given.
"""

import argparse
import json
import math
import subprocess
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from server import COMPLETIONS, RELEASE_BINARY, Server, download, serve

BLOCK_SIZE = 64
DECODE_TOKENS = 64


@dataclass(frozen=True)
class Figures:
    perplexity: float
    capacity: int
    decode_rate: float


def perplexity(server: Server, passages: list[list[int]]) -> float:
    logprobs: list[float] = []
    for passage in passages:
        reply = server.post(COMPLETIONS, {"prompt": passage, "max_tokens": 0, "echo": True, "logprobs": 0})
        logprobs += reply["choices"][0]["logprobs"]["token_logprobs"][1:]
    return math.exp(-sum(logprobs) / len(logprobs))


def capacity(binary: Path, model: Path, flags: str) -> int:
    """The tokens that the pool holds."""
    command = [str(binary), "inspect", "--model", str(model), "--json", "--context", str(BLOCK_SIZE), *flags.split()]
    return BLOCK_SIZE * int(json.loads(subprocess.check_output(command))["streams_that_fit"])


def measure(args: argparse.Namespace, model: Path, text: str, flags: str) -> Figures:
    flags = f"--memory-limit {args.memory_limit} {args.flags} {flags}"
    with serve(args.tailrace, model, flags) as server:
        tokens = server.tokenize(text)
        stride = len(tokens) // args.passages
        assert stride >= args.length, f"the text has only {len(tokens)} tokens"
        passages = [tokens[index * stride :][: args.length] for index in range(args.passages)]
        result = perplexity(server, passages)
        times = server.token_times(passages[-1], DECODE_TOKENS)[:DECODE_TOKENS]
    return Figures(result, capacity(args.tailrace, model, flags), (len(times) - 1) / (times[-1] - times[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tailrace", type=Path, default=RELEASE_BINARY)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--length", type=int, default=2048, help="tokens in each passage")
    parser.add_argument("--memory-limit", default="2GiB")
    parser.add_argument("--flags", default="", help="for both servers")
    args = parser.parse_args()

    model = download(args.tailrace, args.model)
    text = args.text.read_text() if args.text else "\n".join(topics.values())
    floats = measure(args, model, text, "")
    codes = measure(args, model, text, "--kv-bits 8")
    print(f"| KV cache | perplexity | tokens in {args.memory_limit} | decode after {args.length:,} tokens, tokens/s |")
    print("|---|--:|--:|--:|")
    for name, figures in [("16 bits", floats), ("8 bits", codes)]:
        print(f"| {name} | {figures.perplexity:.4f} | {figures.capacity:,} | {figures.decode_rate:.1f} |")
    print(
        f"| change | {codes.perplexity / floats.perplexity - 1:+.2%} | {codes.capacity / floats.capacity:.2f}× "
        f"| {codes.decode_rate / floats.decode_rate:.2f}× |"
    )


if __name__ == "__main__":
    main()
