"""Times tailrace beside mlx-lm on an NVIDIA GPU, with random weights at real models' shapes.

Needs a CUDA build of tailrace, and Python with mlx[cuda13] and mlx-lm at the same version of MLX. Prints Markdown
tables and writes every figure as JSON. mlx-lm compiles for minutes on first use, unless MLX_PTX_CACHE_DIR is warm.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cuda_http
from server import RELEASE_BINARY

HERE = Path(__file__).resolve().parent
PROMPT_TOKENS, LONG_PROMPT_TOKENS, GENERATED_TOKENS = 512, 8000, 128

Figures = dict[str, Any]


@dataclass(frozen=True)
class Case:
    shape: str
    bits: int
    # Numbers of concurrent streams, besides one.
    batches: tuple[int, ...] = ()
    over_http: bool = False

    @property
    def name(self) -> str:
        return f"{self.shape} {'bf16' if self.bits == 16 else f'{self.bits}-bit'}"

    @property
    def folder(self) -> Path:
        return HERE / "shapes" / self.shape


CASES = [
    Case("qwen3-0.6b", 4, over_http=True),
    Case("qwen3-8b", 4, (32,), over_http=True),
    Case("qwen3-8b", 16, (32,)),
    Case("qwen3-30b-a3b", 4),
    Case("granite-4.0-h-350m", 4),
    Case("granite-4.0-h-tiny", 4),
    Case("qwen3.5-35b-a3b", 4),
    Case("gpt-oss-20b", 4),
    Case("gemma-4-26b-a4b", 4),
]


def json_lines(command: Sequence[object], timeout: float | None = None) -> list[Figures]:
    done = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, check=True, timeout=timeout)
    return [json.loads(line) for line in done.stdout.splitlines()]


def peer(*words: object, timeout: float | None = None) -> list[Figures]:
    return json_lines([sys.executable, HERE / "cuda_peer.py", *words], timeout)


def compile_peer() -> None:
    """MLX has a 4-bit kernel for each tile of tokens, and another for heights that 128 does not divide."""
    with ThreadPoolExecutor(6) as pool:
        jobs = [pool.submit(peer, "compile", tokens, rows) for tokens in (16, 32, 64) for rows in (128, 48)]
        for job in jobs:
            job.result()


def bench(binary: Path, case: Case, *flags: object) -> list[Figures]:
    quantize = ["--quantize", case.bits] if case.bits < 16 else []
    common = ["--random-weights", "--json", "--generate-tokens", GENERATED_TOKENS, *quantize]
    return json_lines([binary, "bench", "--model", case.folder, *common, *flags])


def measure(binary: Path, case: Case, peer_timeout: float) -> Figures:
    short, long = bench(binary, case, "--prompt-tokens", f"{PROMPT_TOKENS},{LONG_PROMPT_TOKENS}")
    figures: Figures = {"name": case.name, "tailrace": [short], "long": long, "mlx_lm": []}
    if case.batches:
        streams = ",".join(map(str, case.batches))
        figures["tailrace"] += bench(binary, case, "--prompt-tokens", PROMPT_TOKENS, "--streams", streams)
    config = case.folder / "config.json"
    try:
        figures["mlx_lm"] = peer("measure", config, case.bits, 1, *case.batches, timeout=peer_timeout)
    except subprocess.SubprocessError as error:
        print(f"mlx-lm did not finish {case.name}: {error}", file=sys.stderr)
    if case.over_http:
        with tempfile.TemporaryDirectory() as checkpoint:
            peer("export", config, case.bits, checkpoint)
            figures["http"] = cuda_http.measure(binary, Path(checkpoint), PROMPT_TOKENS, GENERATED_TOKENS)
    return figures


def print_table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |")


def compared(case: Figures, index: int, figure: str) -> list[str]:
    """Ours, mlx-lm's, and how many times better ours is."""
    ours, is_time = case["tailrace"][index][figure], figure.endswith("_ms")
    style = ",.1f" if is_time else ",.0f"
    if not case["mlx_lm"]:
        return [format(ours, style), "did not finish", ""]
    theirs = case["mlx_lm"][index][figure]
    return [format(ours, style), format(theirs, style), f"{theirs / ours if is_time else ours / theirs:.1f}×"]


def report(machine: Figures, cases: list[Figures]) -> None:
    rate, bandwidth = "decode_tokens_per_s", machine["bytes_per_s"]
    print(f"{machine['device']} at {bandwidth / 1e12:.2f} TB/s, MLX {machine['mlx']}, mlx-lm {machine['mlx_lm']}.")
    print(f"{PROMPT_TOKENS} prompt and {GENERATED_TOKENS} generated tokens.", end=" ")
    print("tailrace's figures are the median of three runs, and mlx-lm's the best of three.")
    single, batched, context, served = [], [], [], []
    for case in cases:
        name, ours, long = case["name"], case["tailrace"][0], case["long"][rate]
        share = ours[rate] * ours["weight_bytes_per_token"] / bandwidth
        single.append([name, *compared(case, 0, rate), f"{share:.0%}", *compared(case, 0, "first_token_ms")])
        context.append([name, f"{ours[rate]:,.0f}", f"{long:,.0f}", f"{long / ours[rate]:.0%}"])
        for index, row in enumerate(case["tailrace"] if len(case["tailrace"]) > 1 else []):
            batched.append(
                [name, str(row["streams"]), f"{row[rate]:,.0f}", *compared(case, index, "overall_tokens_per_s")]
            )
        if http := case.get("http"):
            rates = [f"{ours[rate]:,.0f}", f"{http[rate]:,.0f}", f"{1 - http[rate] / ours[rate]:.1%}"]
            served.append([name, *rates, f"{http['ready_s']:.1f}", f"{http['slowest_first_prompt_s']:.2f}"])

    versus = ["mlx-lm", "ratio"]
    header = ["shape", "decode, tokens/s", *versus, "of bandwidth limit", "first token, ms", *versus]
    print_table("One stream. The limit is bandwidth over the weights that a token reads.", header, single)
    header = ["shape", "streams", "decode, tokens/s", "with prefill", *versus]
    print_table("Several streams, in all.", header, batched)
    header = ["shape", f"after {PROMPT_TOKENS} tokens", f"after {LONG_PROMPT_TOKENS:,}", "kept"]
    print_table("Decode by context, in tokens/s.", header, context)
    header = ["shape", "greedy, tokens/s", "sampled over HTTP", "cost", "cold start, s", "slowest first prompt, s"]
    title = "Streaming at temperature 0.8 and top-p 0.9, from a server started with empty kernel caches."
    print_table(
        f"{title} Its first prompts have {', '.join(map(str, cuda_http.FIRST_PROMPTS))} tokens.", header, served
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tailrace", type=Path, default=RELEASE_BINARY)
    parser.add_argument("--json", type=Path, default=Path("cuda.json"), help="where to write the figures")
    parser.add_argument("--only", default="", help="only the cases whose names contain this")
    parser.add_argument("--peer-timeout", type=float, default=600, help="seconds that mlx-lm may take for one case")
    arguments = parser.parse_args()

    compile_peer()
    (machine,) = peer("bandwidth")
    cases: list[Figures] = []
    for case in (case for case in CASES if arguments.only in case.name):
        cases.append(measure(arguments.tailrace, case, arguments.peer_timeout))
        arguments.json.write_text(json.dumps({"machine": machine, "cases": cases}, indent=1) + "\n")
    report(machine, cases)


if __name__ == "__main__":
    main()
