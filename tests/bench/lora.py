"""What LoRA adapters cost: a server whose streams use four of them, against one that has none.

The adapters are random, and cover every linear layer of a model with Llama's layout. Prints a Markdown table.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from server import COMPLETIONS, RELEASE_BINARY, Json, Server, download, serve

ADAPTERS = 4
SHORT_PROMPT, LONG_PROMPT, REPLY = 2, 128, 40
# The high byte of a bf16, for values between 0.002 and 0.008 of either sign.
SMALL = bytes(0x3B | byte & 0x80 for byte in range(256))


def shapes(config: Json) -> dict[str, tuple[int, int]]:
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    dim = config.get("head_dim") or hidden // heads
    queries, keys = heads * dim, config["num_key_value_heads"] * dim
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    blocks = {"self_attn": attention, "mlp": mlp}
    return {f"{block}.{name}_proj": shape for block, modules in blocks.items() for name, shape in modules.items()}


def write_adapter(folder: Path, config: Json, rank: int, seed: int) -> None:
    header, end = {}, 0
    for layer in range(config["num_hidden_layers"]):
        for module, (outputs, inputs) in shapes(config).items():
            for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                offsets = (end, end := end + 2 * shape[0] * shape[1])
                name = f"base_model.model.model.layers.{layer}.{module}.lora_{factor}.weight"
                header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    values = bytearray(random.Random(seed).randbytes(end))
    values[1::2] = values[1::2].translate(SMALL)
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "adapter_model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + values)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))


def rate(server: Server, names: list[str], prompt_tokens: int, reply_tokens: int) -> float:
    """Tokens a second over one request for each name, sent together."""

    def ask(index: int) -> None:
        prompt = random.Random(index).choices(range(100, 30_000), k=prompt_tokens)
        body = {"model": names[index], "prompt": prompt, "max_tokens": reply_tokens, "ignore_eos": True}
        assert server.post(COMPLETIONS, body | {"temperature": 0})["model"] == names[index]

    with ThreadPoolExecutor(len(names)) as pool:
        start = time.perf_counter()
        list(pool.map(ask, range(len(names))))
        return len(names) * (prompt_tokens + reply_tokens - 1) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", type=Path, default=RELEASE_BINARY)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--bits", type=int, nargs="+", choices=(4, 8, 16), default=[4, 16])
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory-limit", default="4GiB", help="of each of the two servers")
    args = parser.parse_args()
    model = download(args.binary, args.model)
    config = json.loads((model / "config.json").read_text())
    cases = [(f"decode, {streams} at once", streams, SHORT_PROMPT, REPLY) for streams in args.streams]
    cases.append((f"prefill, {ADAPTERS} at once", ADAPTERS, LONG_PROMPT, 1))
    print("| bits | work | adapters | base, tokens/s | adapted | share |\n|--:|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for index in range(ADAPTERS):
            write_adapter(Path(scratch) / str(index), config, args.rank, index)
        adapters = "".join(f" --lora adapter{index}={scratch}/{index}" for index in range(ADAPTERS))
        for bits in args.bits:
            flags = f"--served-model-name base --device {args.device} --prefix-cache-size 0"
            flags += f" --memory-limit {args.memory_limit}" + f" --quantize {bits}" * (bits < 16)
            with serve(args.binary, model, flags) as base, serve(args.binary, model, flags + adapters) as adapted:
                for work, streams, *lengths in cases:
                    names = [f"adapter{index % ADAPTERS}" for index in range(streams)]
                    runs = [
                        (rate(base, ["base"] * streams, *lengths), rate(adapted, names, *lengths))
                        for _ in range(args.repeats)
                    ]
                    without, with_them = (statistics.median(column) for column in zip(*runs, strict=True))
                    row = f"{without:.0f} | {with_them:.0f} | {with_them / without:.0%}"
                    print(f"| {bits} | {work} | {len(set(names))} | {row} |", flush=True)


if __name__ == "__main__":
    main()
