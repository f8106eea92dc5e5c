#!/usr/bin/env python3
"""Time tailrace on the CPU beside llama.cpp and transformers. Prints Markdown tables and writes the figures as JSON.

Needs Linux, a C compiler with OpenMP, and `pip install torch torchvision transformers pillow num2words`. Build
llama.cpp with GGML_NATIVE=ON. The GGUF folder holds NAME-bf16.gguf, NAME-q4_0.gguf (`llama-quantize --pure`) and
NAME-q4_k_m.gguf for the names smollm2-360m and granite-1b-a400m. Both servers are timed over HTTP. Every time is the
best of its repeats; nothing else should be running.
"""

import argparse
import functools
import io
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cpu_engines import Transformers, Work, serve_llama_cpp, serve_on_cpu
from huggingface_hub import snapshot_download
from PIL import Image
from server import RELEASE_BINARY

Row = dict[str, Any]

MODELS = {
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite-1b-a400m": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PREFILL, DECODE, STREAMS = Work("prefill 512", 1, 512, 0), Work("decode 96", 1, 2, 96), Work("8 streams", 8, 4, 48)
WORKS = {"prefill": PREFILL, "decode": DECODE, "streams": STREAMS}
LONG = Work("8,000 tokens", 1, 8000, 64)
PARTS = ["speed", "scaling", "context", "vision"]


@dataclass(frozen=True)
class Format:
    name: str
    gguf: str
    bits: int | None
    # None if tailrace reads the GGUF file too, whose size then tells.
    bytes_per_weight: float | None


# Both 4-bit formats take 4.5 bits a weight: a scale for 32 in Q4_0, a scale and a bias for 64 here.
FORMATS = {
    form.name: form
    for form in [
        Format("bf16", "bf16", None, 2),
        Format("4-bit", "q4_0", 4, 4.5 / 8),
        Format("Q4_K_M", "q4_k_m", None, None),
    ]
}


@dataclass(frozen=True)
class Weights:
    """Counts of a model's weights. Both models tie their embeddings to the output layer."""

    output: int
    layers: int
    layers_per_token: int

    @staticmethod
    def of(model: Path) -> "Weights":
        config = json.loads((model / "config.json").read_text())
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        attention = 2 * hidden * (hidden + hidden * config["num_key_value_heads"] // config["num_attention_heads"])
        mlp = 3 * hidden * config["intermediate_size"]
        stored, used = (config.get(key, 1) for key in ("num_local_experts", "num_experts_per_tok"))
        return Weights(hidden * config["vocab_size"], *(layers * (attention + n * mlp) for n in (stored, used)))


@functools.cache
def checkpoint(name: str) -> Path:
    files = ["*config.json", "tokenizer.json", "chat_template.json", "model*.safetensors*"]
    return Path(snapshot_download(name, allow_patterns=files, ignore_patterns="*/*"))


def machine_limits(threads: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("cpu_limits.c"), Path(folder, "limits")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        subprocess.run(["cc", *flags, "-o", program, source], check=True)
        output = subprocess.check_output(program, env=os.environ | {"OMP_NUM_THREADS": str(threads)})
    bandwidth, arithmetic = map(float, output.split())
    name = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line)
    return {"processor": name.partition(": ")[2], "threads": threads, "read GB/s": bandwidth, "f32 GFLOP/s": arithmetic}


def compare(
    args: argparse.Namespace, name: str, form: Format, threads: int, works: list[Work]
) -> tuple[list[Row], Row]:
    """Rates for each kind of work, and the server's memory. The engines take turns, so that both meet the same noise."""
    model, gguf, rows = checkpoint(MODELS[name]), args.gguf / f"{name}-{form.gguf}.gguf", []
    label, weights = {"model": name, "format": form.name}, Weights.of(model)
    count = weights.output + weights.layers
    size = (count * form.bytes_per_weight if form.bytes_per_weight else gguf.stat().st_size) / 1e6
    with (
        serve_on_cpu(args.tailrace, model if form.bytes_per_weight else gguf, threads, form.bits) as tailrace,
        serve_llama_cpp(args.llama, gguf, threads, max(work.streams for work in works), 1024) as peer,
    ):
        resident = tailrace.server.resident_bytes() / 1e6
        for work in works:
            ours = theirs = math.inf
            for _ in range(args.repeats):
                ours = min(ours, tailrace.seconds(work))
                theirs = min(theirs, peer.seconds(work))
            tokens = work.streams * (work.prompt + work.generated)
            rates = {"tailrace tokens/s": tokens / ours, "llama.cpp tokens/s": tokens / theirs, "ratio": theirs / ours}
            rows.append(label | {"work": work.name} | rates)
            print(threads, "threads:", rows[-1], file=sys.stderr)
        memory = {"weights MB": size, "resident MB": resident, "extra MB": resident - size}
        return rows, label | memory | {"idle CPU %": 100 * tailrace.idle_cpu_share()}


def shares(row: Row, memory: Row, machine: Row) -> Row:
    """Counts the weights alone. Integer products can pass the f32 peak."""
    weights, rate = Weights.of(checkpoint(MODELS[row["model"]])), row["tailrace tokens/s"]
    per_token = weights.layers_per_token + (0 if row["work"] == PREFILL.name else weights.output)
    bytes_per_weight = 1e6 * memory["weights MB"] / (weights.output + weights.layers)
    bandwidth = 100 * rate * per_token * bytes_per_weight / 1e9 / machine["read GB/s"]
    return {
        "% of bandwidth": bandwidth if row["work"] == DECODE.name else None,
        "% of f32 peak": 100 * rate * 2 * per_token / 1e9 / machine["f32 GFLOP/s"],
    }


def scaling(args: argparse.Namespace) -> list[Row]:
    name, form = "smollm2-360m", FORMATS["4-bit"]
    one, two = (compare(args, name, form, threads, [PREFILL, DECODE])[0] for threads in (1, 2))
    return [
        {"model": name, "format": form.name, "work": slow["work"], "engine": key.split()[0]}
        | {"1 thread": slow[key], "2 threads": fast[key], "gain": fast[key] / slow[key]}
        for slow, fast in zip(one, two, strict=True)
        for key in ("tailrace tokens/s", "llama.cpp tokens/s")
    ]


def context(args: argparse.Namespace) -> list[Row]:
    """One run of each, since llama.cpp takes minutes over this prompt."""
    name, form = "smollm2-360m", FORMATS["4-bit"]
    with serve_on_cpu(args.tailrace, checkpoint(MODELS[name]), args.threads, form.bits) as tailrace:
        ours = tailrace.prefill_and_decode_rates(LONG)
    with serve_llama_cpp(args.llama, args.gguf / f"{name}-{form.gguf}.gguf", args.threads, 1, 8192) as peer:
        theirs = peer.prefill_and_decode_rates(LONG)
    return [
        {f"{name} {form.name}, {LONG.name}": phase, "tailrace tokens/s": own, "llama.cpp tokens/s": other}
        | {"ratio": own / other}
        for phase, own, other in zip(("prefill", "decode"), ours, theirs, strict=True)
    ]


def photo_sized_png(seed: int) -> bytes:
    """A new image each time, so that no cache can know it."""
    file = io.BytesIO()
    Image.frombytes("RGB", (32, 24), random.Random(seed).randbytes(32 * 24 * 3)).resize((640, 480)).save(file, "PNG")
    return file.getvalue()


def vision(args: argparse.Namespace) -> list[Row]:
    model, rows = checkpoint(VISION_MODEL), []
    peer = Transformers(model, args.threads, args.torch_dtype)
    with serve_on_cpu(args.tailrace, model, args.threads) as tailrace:
        # The single tiles also warm both engines up for the one long run.
        for name, split, seeds in [("one tile", False, range(args.repeats + 1)), ("own tiles", True, range(-1, 0))]:
            images = [photo_sized_png(seed) for seed in seeds]
            ours, tokens = min(tailrace.first_token(png, split) for png in images)
            theirs, peer_tokens = min(peer.first_token(png, split) for png in images)
            assert tokens == peer_tokens, f"the prompts differ: {tokens} and {peer_tokens} tokens"
            times = {"tailrace s": ours, f"transformers {args.torch_dtype} s": theirs, "ratio": theirs / ours}
            rows.append({"SmolVLM-256M, 640x480 image": name, "prompt tokens": tokens} | times)
    return rows


def markdown(rows: list[Row]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
        return "" if value is None else str(value)

    alignment = ["---" if isinstance(value, str) else "--:" for value in rows[0].values()]
    lines = [list(rows[0]), alignment, *([cell(value) for value in row.values()] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama", type=Path, required=True, help="folder of llama-server")
    parser.add_argument("--gguf", type=Path, required=True, help="folder of the GGUF files")
    parser.add_argument("--json", type=Path, required=True, help="where to write the figures")
    parser.add_argument("--tailrace", type=Path, default=RELEASE_BINARY)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--torch-dtype", default="float32", help="bfloat16 is faster only with bf16 instructions")
    args = parser.parse_args()

    machine = machine_limits(args.threads)
    tables: dict[str, list[Row]] = {"machine": [machine]}
    measured: list[tuple[Row, Row]] = []
    try:
        for name in args.models if "speed" in args.parts else []:
            for form in args.formats:
                rows, memory = compare(args, name, FORMATS[form], args.threads, [WORKS[it] for it in args.works])
                measured += [(row, memory) for row in rows]
                # A shared machine's limits vary, so they too are the best seen.
                machine |= {key: max(value, machine[key]) for key, value in machine_limits(args.threads).items()}
                tables["speed"] = [row | shares(row, its_memory, machine) for row, its_memory in measured]
                tables.setdefault("memory", []).append(memory)
        for part, measure in [("scaling", scaling), ("context", context), ("vision", vision)]:
            if part in args.parts:
                tables[part] = measure(args)
    finally:
        args.json.write_text(json.dumps(tables, indent=2) + "\n")
        print("\n\n".join(f"### {title.capitalize()}\n\n{markdown(rows)}" for title, rows in tables.items()))


if __name__ == "__main__":
    main()
