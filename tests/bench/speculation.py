"""What speculation gains, as ratios to `--speculate off` in the same run. See docs/speculation.md."""

import argparse
import json
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from server import CHAT, RELEASE_BINARY, Json, Server, free_port, running, serve
from speculation_prompts import CROWD, PROMPTS, Prompt

OUTCOMES = ("accepted", "rejected")


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    seconds: float
    accepted: int
    rejected: int


def ask(server: Server, prompt: Prompt, tokens: int, temperature: float = 0, seed: int = 0) -> Reply:
    body = {"messages": [{"role": "user", "content": prompt.text}], "max_tokens": tokens} | prompt.fields
    start = time.perf_counter()
    reply = server.post(CHAT, body | {"temperature": temperature, "seed": seed})
    seconds = time.perf_counter() - start
    usage = reply["usage"]
    drafts = [usage.get("completion_tokens_details", {}).get(f"{kind}_prediction_tokens", 0) for kind in OUTCOMES]
    return Reply(reply["choices"][0]["message"]["content"], usage["completion_tokens"], seconds, *drafts)


def decoded(servers: Sequence[Server], prompt: Prompt, args: argparse.Namespace) -> list[Reply]:
    """Each server's quickest reply. One token is asked for first, so that the prompt is cached and not timed."""
    for server in servers:
        ask(server, Prompt(prompt.text), 1)
    rounds = [[ask(server, prompt, args.tokens, args.temperature) for server in servers] for _ in range(args.rounds)]
    return [min(replies, key=lambda reply: reply.seconds) for replies in zip(*rounds, strict=True)]


def compare(plain: Reply, drafted: Reply) -> Json:
    return {
        "tokens": drafted.tokens,
        "off_tokens_per_s": round(plain.tokens / plain.seconds, 1),
        "ratio": round(drafted.tokens / drafted.seconds / (plain.tokens / plain.seconds), 3),
        "accepted": drafted.accepted,
        "rejected": drafted.rejected,
        "same_reply": drafted.text == plain.text,
    }


@contextmanager
def off_and_on(args: argparse.Namespace, more_flags: str = "") -> Iterator[tuple[Server, Server]]:
    flags = f"--device {args.device} {args.flags}"
    with (
        serve(args.tailrace, args.model, f"{flags} --speculate off") as off,
        serve(args.tailrace, args.model, f"{flags} --speculate auto {more_flags}") as on,
    ):
        yield off, on


def lookup(args: argparse.Namespace) -> Iterator[Json]:
    """With no draft model."""
    with off_and_on(args) as servers:
        for kind in args.kinds or PROMPTS:
            yield {"kind": kind} | compare(*decoded(servers, PROMPTS[kind], args))


def crowd(args: argparse.Namespace) -> Iterator[Json]:
    """Free prose in many streams."""

    def rate(server: Server, streams: int) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(streams) as pool:
            replies = list(pool.map(lambda prompt: ask(server, prompt, args.tokens), CROWD[:streams]))
        return sum(reply.tokens for reply in replies) / (time.perf_counter() - start)

    with off_and_on(args) as servers:
        for streams in (1, 8, 32):
            rounds = [[rate(server, streams) for server in servers] for _ in range(args.rounds)]
            off, on = (max(rates) for rates in zip(*rounds, strict=True))
            yield {"streams": streams, "off_tokens_per_s": round(off, 1), "ratio": round(on / off, 3)}


def llama_server(args: argparse.Namespace, drafts: int) -> AbstractContextManager[Server]:
    port = free_port()
    command = [args.llama_server, "-m", args.gguf, "-md", args.draft_gguf, "--port", str(port), "-c", "2048"]
    command += ["-np", "1", "--spec-type", "draft-simple", "--spec-draft-n-max", str(drafts)]
    return running(command, port, {}, subprocess.DEVNULL)


def draft(args: argparse.Namespace) -> Iterator[Json]:
    """With a draft model, and against llama.cpp with the same pair at the better of two lengths, one its default."""
    with off_and_on(args, f"--draft-model {args.draft_model}") as servers, ExitStack() as stack:
        peers = [stack.enter_context(llama_server(args, drafts)) for drafts in (4, 16) if args.llama_server]
        for kind in args.kinds or ("prose", "code"):
            plain, drafted, *others = decoded([*servers, *peers], PROMPTS[kind], args)
            row = {"kind": kind} | compare(plain, drafted)
            if others:
                peer = max(other.tokens / other.seconds for other in others)
                row["llama_cpp_tokens_per_s"] = round(peer, 1)
                row["ratio_to_llama_cpp"] = round(drafted.tokens / drafted.seconds / peer, 3)
            yield row


def equality(args: argparse.Namespace) -> Iterator[Json]:
    """How many replies differ, greedy and sampled. Each is its own prediction, so nearly every token is drafted."""
    with off_and_on(args) as (off, on):
        pairs = []
        for seed, prompt in enumerate([*PROMPTS.values(), *CROWD[:11]]):
            temperature = seed % 2
            plain = ask(off, prompt, args.tokens, temperature, seed)
            predicted = Prompt(prompt.text, prompt.fields | {"prediction": {"type": "content", "content": plain.text}})
            pairs.append((plain, ask(on, predicted, args.tokens, temperature, seed)))
    yield {
        "replies": len(pairs),
        "differ": sum(plain.text != drafted.text for plain, drafted in pairs),
        "tokens": sum(drafted.tokens for _, drafted in pairs),
        "accepted": sum(drafted.accepted for _, drafted in pairs),
    }


def step(args: argparse.Namespace) -> Iterator[Json]:
    """The time of a step that verifies 8 tokens, against a one-token step. Only the model's config is read."""

    def rate(*more: str) -> float:
        command = [args.tailrace, "bench", "--random-weights", "--json", "--model", args.model, "--device", args.device]
        command += ["--prompt-tokens", "128", "--generate-tokens", str(args.tokens), "--runs", str(args.rounds)]
        return float(json.loads(subprocess.check_output([*command, *args.flags.split(), *more]))["decode_tokens_per_s"])

    plain = rate()
    yield {"one_token_ms": round(1000 / plain, 2), "ratio": round(plain / rate("--drafts", "7"), 3)}


def main() -> None:
    parts = {part.__name__: part for part in (lookup, crowd, draft, equality, step)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--tailrace", type=Path, default=RELEASE_BINARY)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=("auto", "cpu", "gpu"), default="auto")
    parser.add_argument("--flags", default="", help="for tailrace, as in --flags='--quantize 4'")
    parser.add_argument("--kinds", nargs="+", choices=PROMPTS)
    parser.add_argument("--tokens", type=int, default=128, help="the most in a reply")
    parser.add_argument("--rounds", type=int, default=2, help="each server's best counts")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--llama-server", help="the program; it needs the next two")
    parser.add_argument("--gguf")
    parser.add_argument("--draft-gguf")
    args = parser.parse_args()
    for row in parts[args.part](args):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
