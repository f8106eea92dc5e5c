"""Alternates three real models under a memory limit that holds two. Prints a Markdown table.

It fails on any refusal, on an answer that changes from one load to the next, and if the process outgrows the limit.
"""

import argparse
import json
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from server import COMPLETIONS, MIB, RELEASE_BINARY, Json, Server, serve

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "ibm-granite/granite-4.0-350m",
]
IDLE_SECONDS = 5


@dataclass(frozen=True)
class Answer:
    model: str
    seconds_to_first_token: float


def check_that_two_fit(binary: Path, flags: str) -> None:
    command = [str(binary), "inspect", "--json", "--model", MODELS[0], *flags.split()]
    plan = json.loads(subprocess.check_output(command))
    shares = sorted(model["share"] for model in plan["models"])
    assert sum(shares[1:]) <= plan["room"] < sum(shares), f"the limit must hold any two models, and not three: {plan}"


def states(server: Server) -> dict[str, str]:
    with server.open("/v1/models") as response:
        return {card["id"]: card["state"] for card in json.load(response)["data"]}


def probe(server: Server, model: str) -> str:
    body: Json = {"model": model, "prompt": "The capital of France is", "max_tokens": 2, "temperature": 0}
    reply = server.post(COMPLETIONS, body)
    assert reply["model"] == model, reply
    text: str = reply["choices"][0]["text"]
    return text


def gaps_beside_load(server: Server, on_gpu: bool) -> tuple[float, float]:
    """How long the second model takes to load and answer, and the longest pause meanwhile in a stream of the first."""
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(server.token_times, [5] * 8, 1000 if on_gpu else 200, model=MODELS[0])
        time.sleep(0.05 if on_gpu else 0.5)
        start = time.perf_counter()
        probe(server, MODELS[1])
        end = time.perf_counter()
        gaps = [later - earlier for earlier, later in pairwise(stream.result()) if later > start and earlier < end]
    return end - start, max(gaps)


def client(server: Server, seed: int, deadline: float, expected: dict[str, str]) -> list[Answer]:
    """Asks the models in turn. Prompts are new, so that the caches fill, and one stream in five is cut short."""
    rng = random.Random(seed)
    answers: list[Answer] = []
    while time.monotonic() < deadline:
        model = MODELS[(seed + len(answers)) % len(MODELS)]
        prompt = [rng.randrange(100, 40_000) for _ in range(rng.randrange(8, 256))]
        body: Json = {"model": model, "prompt": prompt, "max_tokens": 16, "ignore_eos": True}
        start = time.monotonic()
        chunks = server.stream(COMPLETIONS, body)
        assert next(chunks)["model"] == model
        answers.append(Answer(model, time.monotonic() - start))
        if rng.random() < 0.2:
            chunks.close()
        else:
            list(chunks)
            assert probe(server, model) == expected[model], f"{model} has changed its answer"
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=RELEASE_BINARY)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--limit-mib", type=int, default=1800, help="a GPU needs more, for its context and workspace")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--clients", type=int, default=3)
    arguments = parser.parse_args()

    flags = f"--add-model {','.join(MODELS[1:])} --memory-limit {arguments.limit_mib}MiB --max-model-len 1024"
    flags += f" --device {arguments.device} --idle-timeout {IDLE_SECONDS}s"
    check_that_two_fit(arguments.binary, flags)
    with serve(arguments.binary, MODELS[0], flags) as server:
        load_seconds, longest_gap = gaps_beside_load(server, arguments.device == "gpu")
        expected = {model: probe(server, model) for model in MODELS}
        deadline = time.monotonic() + arguments.seconds
        with ThreadPoolExecutor(arguments.clients) as pool:
            running = [pool.submit(client, server, seed, deadline, expected) for seed in range(arguments.clients)]
            answers = [answer for future in running for answer in future.result()]
        while set(states(server).values()) != {"unloaded"}:
            time.sleep(0.2)
        time.sleep(1)

        print("| model | streams | loads | longest wait for a token, s |\n|---|--:|--:|--:|")
        for model in MODELS:
            waits = [answer.seconds_to_first_token for answer in answers if answer.model == model]
            loads = server.metric(f'model_loads_total{{model="{model}"}}')
            print(f"| {model} | {len(waits)} | {loads:.0f} | {max(waits):.1f} |")
        peak = server.peak_resident_bytes() / MIB
        print(
            f"\nNo request failed. The peak resident size was {peak:.0f} MiB, under a limit of {arguments.limit_mib}."
        )
        print(f"With every model unloaded it was {server.resident_bytes() / MIB:.0f} MiB.")
        print(f"A load and its first reply took {load_seconds:.2f} s beside a stream,", end=" ")
        print(f"whose longest pause was {longest_gap * 1000:.0f} ms.")
        # On a GPU the limit is for the device's memory, which this does not see.
        assert arguments.device == "gpu" or peak <= arguments.limit_mib, "the process outgrew the limit"


if __name__ == "__main__":
    main()
