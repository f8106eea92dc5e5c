"""What `--activation-bits 8` costs in perplexity, on a GPU that has FP8. Needs PyTorch.

A real model's matrices are rounded to FP8 with a scale for each row. The text is that of kv_bits.py.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from kv_bits import perplexity
from race_checkpoints import FP8_CONFIG, to_fp8
from safetensors.torch import load_file, save_file
from server import RELEASE_BINARY, download, serve

PASSAGES, LENGTH = 8, 2048


def write_fp8(source: Path, folder: Path) -> None:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        module = name.removesuffix("weight")
        tensors |= {module + part: tensor for part, tensor in to_fp8(tensors[name].float()).items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": FP8_CONFIG}
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tailrace", type=Path, default=RELEASE_BINARY)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    source = download(args.tailrace, args.model)
    print("| weights | activations | perplexity |\n|---|---|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        fp8 = Path(scratch) / "fp8"
        write_fp8(source, fp8)
        cases = [("bf16 | bf16", source, ""), ("FP8 | bf16", fp8, ""), ("FP8 | FP8", fp8, "--activation-bits 8")]
        for name, model, flags in cases:
            with serve(args.tailrace, model, f"--memory-limit 3GiB --max-sequences 1 {flags}") as server:
                tokens = server.tokenize("\n".join(topics.values()))
                passages = [tokens[index * (len(tokens) // PASSAGES) :][:LENGTH] for index in range(PASSAGES)]
                print(f"| {name} | {perplexity(server, passages):.4f} |", flush=True)


if __name__ == "__main__":
    main()
