"""Races tailrace against vLLM on one NVIDIA GPU, with random weights at real models' shapes.

Run it with the Python that has vLLM. The servers take turns, get the same requests over HTTP, and do not speculate.
Prints a Markdown table for each model, and writes every figure as JSON. vLLM compiles for minutes at each start.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import race_checkpoints
from race_work import MODEL_NAME, TOKENS_PER_SECOND, WORK, Figures, measure
from server import KERNEL_CACHES, RELEASE_BINARY, free_port, running

SHAPES = Path(__file__).resolve().parent / "shapes"
SEQUENCES = 128

# For each kind of work, its figures.
Results = dict[str, Figures]


@dataclass(frozen=True)
class Entrant:
    form: str
    flags: str = ""
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    shape: Path
    ours: Entrant
    # Each figure of vLLM's is the best of these.
    peers: list[Entrant]


BF16 = Entrant("bf16")
MACHETE_AND_MARLIN = [Entrant("gptq"), Entrant("gptq", variables={"VLLM_DISABLED_KERNELS": "MacheteLinearKernel"})]
CASES = {
    "0.6b-bf16": Case(SHAPES / "qwen3-0.6b", BF16, [BF16]),
    "8b-bf16": Case(SHAPES / "qwen3-8b", BF16, [BF16]),
    "8b-fp8": Case(SHAPES / "qwen3-8b", Entrant("fp8", "--activation-bits 8"), [Entrant("fp8")]),
    "8b-8bit": Case(SHAPES / "qwen3-8b", Entrant("bf16", "--quantize 8"), []),
    "8b-4bit": Case(SHAPES / "qwen3-8b", Entrant("mlx"), MACHETE_AND_MARLIN),
    "30b-a3b-4bit": Case(SHAPES / "qwen3-30b-a3b", Entrant("mlx"), MACHETE_AND_MARLIN[:1]),
}


def run(command: list[str], variables: dict[str, str], work: list[str]) -> Results:
    port = free_port()
    command = [*command, "--host", "127.0.0.1", "--port", str(port), "--served-model-name", MODEL_NAME]
    start = time.perf_counter()
    with running(command, port, variables):
        ready = {"start": {"to ready, s": time.perf_counter() - start}}
        return ready | asyncio.run(measure(port, work))


def checkpoint(args: argparse.Namespace, case: Case, entrant: Entrant) -> str:
    folder = args.checkpoints / f"{case.shape.name}-{entrant.form}"
    race_checkpoints.write(case.shape, entrant.form, folder)
    return str(folder)


def run_tailrace(args: argparse.Namespace, case: Case) -> Results:
    command = [str(args.tailrace.resolve()), "serve", "--model", checkpoint(args, case, case.ours)]
    flags = f"--log-level warn --max-sequences {SEQUENCES} --speculate off {case.ours.flags} {args.tailrace_flags}"
    with tempfile.TemporaryDirectory() as empty:
        return run(command + flags.split(), dict.fromkeys(KERNEL_CACHES, empty), args.work)


def run_vllm(args: argparse.Namespace, case: Case, entrant: Entrant) -> Results:
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", checkpoint(args, case, entrant)]
    flags = f"--max-num-seqs {SEQUENCES} --disable-uvicorn-access-log {entrant.flags} {args.vllm_flags}"
    quiet = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING", "HF_HUB_OFFLINE": "1"}
    return run(command + flags.split(), quiet | entrant.variables, args.work)


def print_table(name: str, ours: Results, peers: list[Results]) -> None:
    """A ratio over 1 is ours, whether the figure is a rate or a time."""
    print(f"\n| {name} | figure | tailrace | vLLM | ratio |\n|---|---|--:|--:|--:|")
    rows = dict.fromkeys((work, figure) for results in [ours, *peers] for work in results for figure in results[work])
    for work, figure in rows:
        is_rate = figure == TOKENS_PER_SECOND
        own = ours.get(work, {}).get(figure)
        theirs = (max if is_rate else min)((peer[work][figure] for peer in peers if work in peer), default=None)
        ratio = f"{own / theirs if is_rate else theirs / own:.2f}×" if own and theirs else ""
        values = [f"{value:,.1f}" if value else "" for value in (own, theirs)]
        print(f"| {' | '.join([work, figure, *values, ratio])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tailrace", type=Path, default=RELEASE_BINARY)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--checkpoints", type=Path, default=Path("target/race"), help="kept for the next run; 70 GB")
    parser.add_argument("--tailrace-flags", default="", help="such as --tailrace-flags='--memory-limit 22GiB'")
    parser.add_argument("--vllm-flags", default="")
    parser.add_argument("--no-vllm", action="store_true", help="time tailrace alone, as when tuning")
    parser.add_argument("--json", type=Path, default=Path("race.json"), help="where to write the figures")
    args = parser.parse_args()

    figures = {}
    for name in args.cases:
        case = CASES[name]
        ours = run_tailrace(args, case)
        peers = [] if args.no_vllm else [run_vllm(args, case, entrant) for entrant in case.peers]
        print_table(name, ours, peers)
        figures[name] = {"tailrace": ours, "vllm": peers}
        args.json.write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    main()
