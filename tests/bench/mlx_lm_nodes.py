"""Counts the nodes that mlx-lm builds for a decode step of the test checkpoints, and writes them to tests/fixtures.

Needs mlx-lm, MLX at the pinned version, and g++, without which MLX's CPU fuses nothing. Then
`cargo test --test families than_mlx_lms -- --nocapture` prints our counts beside them, and fails if one is larger.
"""

import io
import json
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import ArraysCache, make_prompt_cache
from mlx_lm.sample_utils import make_sampler
from mlx_lm.utils import load_model

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Dense, experts, and a hybrid of attention and gated delta layers.
STEPPED = ["qwen3-mlx", "qwen3_moe-mlx", "qwen3_5-mlx"]
SAMPLERS: dict[str, dict[str, float]] = {
    "greedy": {},
    "top-p": {"temp": 0.7, "top_p": 0.8},
    "top-k and top-p": {"temp": 0.7, "top_p": 0.8, "top_k": 20},
}


def load(name: str) -> Any:
    model, _ = load_model(FIXTURES / "models" / name)
    model.set_dtype(mx.float32)  # The only precision in which its experts run on a CPU.
    return model


def nodes(*arrays: Any) -> int:
    dot = io.StringIO()
    mx.export_to_dot(dot, *arrays)
    return dot.getvalue().count("shape=rectangle")


def forward(model: Any) -> int:
    """The forward pass of one stream."""
    cache = make_prompt_cache(model)
    for tokens in (list(range(8)), [1]):
        mx.eval(model(mx.array([tokens]), cache=cache), [layer.state for layer in cache])
    logits = model(mx.array([[2]]), cache=cache)
    # Keys and values are in the logits' graph already. Recurrent state is not.
    return nodes(logits, *(array for layer in cache if isinstance(layer, ArraysCache) for array in layer.cache))


def step(model: Any, streams: int, sampling: dict[str, float]) -> int:
    """What its own generation loop evaluates for a token, sampling included, once it has settled."""
    counts: list[int] = []
    start = mx.async_eval

    def counted(*arrays: Any) -> None:
        counts.append(nodes(*arrays))
        start(*arrays)

    sampler = make_sampler(**sampling)
    prompts = [list(range(4 + index % 3)) for index in range(streams)]
    with patch.object(mx, "async_eval", counted):
        if streams == 1:
            list(generate_step(mx.array(prompts[0]), model, max_tokens=6, sampler=sampler))
        else:
            generator = BatchGenerator(model, max_tokens=20, sampler=sampler)
            generator.insert(prompts)
            for _ in range(6):
                assert len(generator.next_generated()) == streams
    return min(counts[-3:])


def main() -> None:
    passes: dict[str, int] = {}
    for folder in sorted((FIXTURES / "models").iterdir()):
        try:
            passes[folder.name] = forward(load(folder.name))
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            print(f"mlx-lm cannot run {folder.name}: {str(error).splitlines()[0]}", file=sys.stderr)
    steps = [
        {"model": name, "streams": streams, "sampler": label, **sampling, "nodes": step(load(name), streams, sampling)}
        for name in STEPPED
        for streams in (1, 8)
        for label, sampling in SAMPLERS.items()
    ]
    (FIXTURES / "mlx_lm_nodes.json").write_text(json.dumps({"forward": passes, "steps": steps}, indent=1) + "\n")


if __name__ == "__main__":
    main()
