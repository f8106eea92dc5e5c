"""Random checkpoints at a real model's shape, in the forms that race.py serves."""

import json
from collections.abc import Callable
from functools import cache
from itertools import groupby
from pathlib import Path

import torch
import transformers
from cuda_http import write_tokenizer
from safetensors.torch import save_file
from server import Json

Tensors = dict[str, torch.Tensor]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The standard deviation of a uniform 4-bit code.
CODE_DEVIATION = 4.61


def packed_codes(rows: int, words: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31 - 1, (rows, words), dtype=torch.int32, device=DEVICE)


def signed_scales(rows: int, columns: int, deviation: float) -> torch.Tensor:
    """With one sign, GPTQ's zero of 8, half a step from the codes' mean, would bias every row alike."""
    return torch.randn(rows, columns, device=DEVICE).sign() * deviation / CODE_DEVIATION


def bf16(rows: int, columns: int, deviation: float) -> Tensors:
    return {"weight": (torch.randn(rows, columns, device=DEVICE) * deviation).bfloat16()}


def mlx(rows: int, columns: int, deviation: float) -> Tensors:
    scales = signed_scales(rows, columns // 64, deviation)
    codes = packed_codes(rows, columns // 8).view(torch.uint32)
    return {"weight": codes, "scales": scales.bfloat16(), "biases": (scales * -7.5).bfloat16()}


def gptq(rows: int, columns: int, deviation: float) -> Tensors:
    return {
        "qweight": packed_codes(columns // 8, rows),
        "scales": signed_scales(columns // 128, rows, deviation).half(),
        "qzeros": torch.full((columns // 128, rows // 8), 0x7777_7777, dtype=torch.int32),
        "g_idx": torch.arange(columns, dtype=torch.int32) // 128,
    }


def to_fp8(weights: torch.Tensor) -> Tensors:
    scales = weights.abs().amax(1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return {"weight": (weights / scales).to(torch.float8_e4m3fn), "weight_scale": scales}


def fp8(rows: int, columns: int, deviation: float) -> Tensors:
    return to_fp8(torch.randn(rows, columns, device=DEVICE) * deviation)


FP8_NUMBERS = {"num_bits": 8, "type": "float", "symmetric": True}
FP8_SCHEME = {
    "targets": ["Linear"],
    "weights": FP8_NUMBERS | {"strategy": "channel", "dynamic": False},
    "input_activations": FP8_NUMBERS | {"strategy": "token", "dynamic": True},
}
FP8_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": FP8_SCHEME},
    "ignore": ["lm_head"],
}
GPTQ_CONFIG = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
FORMS: dict[str, tuple[Callable[[int, int, float], Tensors], Json]] = {
    "bf16": (bf16, {}),
    "fp8": (fp8, {"quantization_config": FP8_CONFIG}),
    "mlx": (mlx, {"quantization": {"group_size": 64, "bits": 4}}),
    "gptq": (gptq, {"quantization_config": GPTQ_CONFIG}),
}


def published_shapes(model: torch.nn.Module) -> dict[str, tuple[int, ...]]:
    """transformers stacks a layer's experts in memory, but checkpoints hold each by itself."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, parameter in model.named_parameters():
        prefix, _, leaf = name.rpartition(".")
        if parameter.dim() < 3:
            shapes[name] = tuple(parameter.shape)
            continue
        experts, rows, columns = parameter.shape
        parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for expert in range(experts):
            shapes |= {f"{prefix}.{expert}.{part}.weight": (rows // len(parts), columns) for part in parts}
    return shapes


@cache
def random_matrix(leaf: str, shape: tuple[int, ...], form: str, owner: str) -> Tensors:
    """Matrices with the same owner are copies, which take as long to multiply by and far less to make."""
    # The embedding outweighs the layers, so that a token's experts depend on the token, as in a trained model.
    deviation = {"embed_tokens": 1.0, "o_proj": 0.002, "down_proj": 0.002}.get(leaf, 0.02)
    # As each form is published: routers stay floats, and outside MLX's format the embedding and head do too.
    stays_float = leaf == "gate" or (form != "mlx" and leaf in ("embed_tokens", "lm_head"))
    matrix = bf16 if stays_float else FORMS[form][0]
    return {part: tensor.cpu() for part, tensor in matrix(shape[0], shape[1], deviation).items()}


def random_tensors(name: str, shape: tuple[int, ...], form: str) -> Tensors:
    module = name.removesuffix(".weight")
    if len(shape) == 1:
        return {name: torch.ones(shape, dtype=torch.bfloat16)}
    leaf = module.rpartition(".")[2]
    # Each router and each expert of a layer is its own, and the layers are otherwise alike.
    owner = module if leaf == "gate" else module.partition(".experts.")[2]
    return {f"{module}.{part}": tensor for part, tensor in random_matrix(leaf, shape, form, owner).items()}


def write(shape_folder: Path, form: str, folder: Path) -> None:
    """Does nothing if an earlier run left the checkpoint there. The config is written last, to mark it whole."""
    if (folder / "config.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(shape_folder))
    index: dict[str, str] = {}
    layers = groupby(published_shapes(model).items(), key=lambda item: item[0].split(".")[:3])
    for number, (_, shapes) in enumerate(layers):
        tensors = {key: tensor for name, shape in shapes for key, tensor in random_tensors(name, shape, form).items()}
        file = f"model-{number:05}.safetensors"
        save_file(tensors, folder / file, {"format": "mlx" if form == "mlx" else "pt"})
        index |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    random_matrix.cache_clear()
    config = json.loads((shape_folder / "config.json").read_text())
    write_tokenizer(folder, config["vocab_size"])
    # A grammar needs a token to end with. This is the first made-up word.
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "Ġw0"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    config |= FORMS[form][1] | {"architectures": [type(model).__name__], "eos_token_id": 256}
    (folder / "config.json").write_text(json.dumps(config))
    torch.cuda.empty_cache()
