#!/usr/bin/env python3
"""Measure paged experts against resident ones, and `tailrace inspect` against measured memory, on a CPU.

Prints one JSON object for each part. The `large` part writes 20 GB of random weights under --folder, once.
"""

import argparse
import base64
import json
import math
import os
import random
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from conversations import PROSE
from server import CHAT, COMPLETIONS, MIB, RELEASE_BINARY, Json, Server, download, serve

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TESTS = Path(__file__).parents[1]
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a list.", "Name three rivers in Europe."]


def evict_from_page_cache(model: Path) -> None:
    for path in model.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def rates(server: Server, prompt: list[int], tokens: int) -> Json:
    start = time.perf_counter()
    times = server.token_times(prompt, 1)
    prefill, counters = len(prompt) / (times[0] - start), ("expert_hits_total", "expert_misses_total")
    times, before = [], [0.0, 0.0]
    body = {"prompt": prompt[:32], "max_tokens": tokens, "ignore_eos": True, "temperature": 0.8, "seed": 0}
    for _ in server.stream(COMPLETIONS, body | {"logprobs": 0}):
        before = before if times else [server.metric(name) for name in counters]
        times.append(time.perf_counter())
    hits, misses = (server.metric(name) - earlier for name, earlier in zip(counters, before, strict=True))
    decode = {"decode tokens/s": (tokens - 1) / (times[-1] - times[0]), "decode hit rate": hits / max(hits + misses, 1)}
    return {"prefill tokens/s": prefill} | decode | {"peak MiB": server.peak_resident_bytes() / MIB}


def best_rates(server: Server, prompt: list[int]) -> Json:
    runs = [rates(server, prompt, 64) for _ in range(3)]
    return {key: max(run[key] for run in runs) for key in runs[0]}


def answers(server: Server) -> list[str]:
    bodies = [{"messages": [{"role": "user", "content": it}], "max_tokens": 48, "temperature": 0} for it in QUESTIONS]
    return [server.post(CHAT, body)["choices"][0]["message"]["content"] for body in bodies]


def granite(args: argparse.Namespace) -> Json:
    model, flags = download(args.tailrace, GRANITE), "--device cpu --prefix-cache-size 0"
    with serve(args.tailrace, model, flags) as server:
        prompt = server.tokenize(PROSE[:5000])[:512]
        expected, resident = answers(server), best_rates(server, prompt)
    with serve(args.tailrace, model, f"{flags} --memory-limit 1200MiB") as server:
        same, paged = answers(server) == expected, best_rates(server, prompt)
        evict_from_page_cache(model)
        cold = rates(server, prompt, 64)
    shares = {f"share of {key}": paged[key] / resident[key] for key in ("prefill tokens/s", "decode tokens/s")}
    return {"resident": resident, "paged": paged, "paged, cold": cold, "same greedy answers": same} | shares


def prediction(args: argparse.Namespace) -> Json:
    """The plan for one stream of 2,048 tokens, against the peak of serving just that."""
    cases = [
        ("HuggingFaceTB/SmolLM2-360M-Instruct", ""),
        (GRANITE, "--quantize 4"),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", ""),
    ]
    figures: Json = {}
    for name, extra in cases:
        flags = f"--device cpu --max-sequences 1 --prefix-cache-size 0 {extra}"
        inspect = [args.tailrace, "inspect", "--json", "--context", "2048", "--model", name, *flags.split()]
        plan = json.loads(subprocess.check_output(inspect))
        with serve(args.tailrace, name, flags) as server:
            weights = server.metric("memory_active_bytes")
            text = server.post("/detokenize", {"tokens": server.tokenize(PROSE[:20_000])[:1850]})["prompt"]
            content: list[Json] = [{"type": "text", "text": text}]
            if plan["vision_weights"]:
                png = base64.b64encode((TESTS / "fixtures/images/house-512x512.png").read_bytes()).decode()
                image = {"url": f"data:image/png;base64,{png}", "detail": "low"}
                content.append({"type": "image_url", "image_url": image})
            server.post(CHAT, {"messages": [{"role": "user", "content": content}], "max_tokens": 4})
            peak = server.peak_resident_bytes()
        figures[name] = {"planned weights": plan["weights"], "arrays once loaded": weights}
        figures[name] |= {"planned MiB": plan["total"] / MIB, "peak MiB": peak / MIB, "ratio": plan["total"] / peak}
    return figures


def qwen_tensors(config: Json) -> Iterator[tuple[str, list[int], bool]]:
    """Each tensor of a Qwen3.5 expert model as MLX names it, with its shape and whether it is quantised."""
    hidden, experts, inner = config["hidden_size"], config["num_experts"], config["moe_intermediate_size"]
    heads, head_dim = config["linear_num_value_heads"], config["head_dim"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    queries, keys = (config[key] * head_dim for key in ("num_attention_heads", "num_key_value_heads"))
    mlp = {"gate_proj": [inner, hidden], "up_proj": [inner, hidden], "down_proj": [hidden, inner]}
    delta = {"in_proj_qkv": channels, "in_proj_z": values, "in_proj_a": heads, "in_proj_b": heads}
    yield from ((name, [config["vocab_size"], hidden], True) for name in ("model.embed_tokens", "lm_head"))
    yield "model.norm.weight", [hidden], False
    for index in range(config["num_hidden_layers"]):
        matrices = {"mlp.gate": [experts, hidden], "mlp.shared_expert_gate": [1, hidden]}
        matrices |= {f"mlp.shared_expert.{name}": shape for name, shape in mlp.items()}
        matrices |= {f"mlp.switch_mlp.{name}": [experts, *shape] for name, shape in mlp.items()}
        vectors = {"input_layernorm.weight": [hidden], "post_attention_layernorm.weight": [hidden]}
        if (index + 1) % config["full_attention_interval"]:
            matrices |= {f"linear_attn.{name}": [rows, hidden] for name, rows in delta.items()}
            matrices["linear_attn.out_proj"] = [hidden, values]
            vectors |= {"linear_attn.A_log": [heads], "linear_attn.dt_bias": [heads]}
            vectors["linear_attn.conv1d.weight"] = [channels, config["linear_conv_kernel_dim"], 1]
            vectors["linear_attn.norm.weight"] = [config["linear_value_head_dim"]]
        else:
            widths = {"q_proj": 2 * queries, "k_proj": keys, "v_proj": keys}
            matrices |= {f"self_attn.{name}": [rows, hidden] for name, rows in widths.items()}
            matrices["self_attn.o_proj"] = [hidden, queries]
            vectors |= {"self_attn.q_norm.weight": [head_dim], "self_attn.k_norm.weight": [head_dim]}
        for group, is_quantised in ((matrices, True), (vectors, False)):
            yield from ((f"model.layers.{index}.{name}", shape, is_quantised) for name, shape in group.items())


def write_random_qwen(folder: Path) -> None:
    config = json.loads((TESTS / "bench/shapes/qwen3.5-35b-a3b/config.json").read_text())
    # In bf16: one, a scale of 1/256, and the bias that centres sixteen such levels on zero.
    one, scale, bias = b"\x80\x3f", b"\x80\x3b", b"\xf0\xbc"
    entries: list[tuple[str, list[int], bytes | None]] = []
    for name, shape, is_quantised in qwen_tensors(config["text_config"]):
        if is_quantised:
            entries.append((f"{name}.weight", [*shape[:-1], shape[-1] // 8], None))
            groups = [*shape[:-1], shape[-1] // 64]
            entries += [(f"{name}.scales", groups, scale), (f"{name}.biases", groups, bias)]
        else:
            entries.append((name, shape, one))
    header, end = {}, 0
    for name, shape, fill in entries:
        start, end = end, end + math.prod(shape) * (2 if fill else 4)
        header[name] = {"dtype": "BF16" if fill else "U32", "shape": shape, "data_offsets": [start, end]}
    chance, text = random.Random(0), json.dumps(header).encode()
    noise = b"".join(chance.randbytes(64 * MIB) for _ in range(5))
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, shape, fill in entries:
            size, first = math.prod(shape), chance.randrange(32 * MIB)
            file.write(fill * size if fill else memoryview(noise)[first : first + 4 * size])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((TESTS / "fixtures/models/llama" / name).read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"quantization": {"bits": 4, "group_size": 64}}))


def large(args: argparse.Namespace) -> Json:
    folder, figures = args.folder / "qwen-35b-random", {}
    if not (folder / "config.json").exists():
        write_random_qwen(folder)
    for limit in ("6GiB", "10GiB"):
        flags = f"--device cpu --memory-limit {limit} --prefix-cache-size 0"
        plan = json.loads(subprocess.check_output([args.tailrace, "inspect", "--json", "-m", folder, *flags.split()]))
        with serve(args.tailrace, folder, flags) as server:
            prompt = random.Random(0).choices(range(100_000), k=256)
            figures[limit] = {"slots": plan["expert_slots"]} | rates(server, prompt, 32)
    return figures


def main() -> None:
    parts = {part.__name__: part for part in (granite, prediction, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tailrace", type=Path, default=RELEASE_BINARY)
    parser.add_argument("--folder", type=Path, default=TESTS.parent / "target")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    for name in args.parts:
        print(json.dumps({name: parts[name](args)}), flush=True)


if __name__ == "__main__":
    main()
