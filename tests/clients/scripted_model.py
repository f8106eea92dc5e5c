"""Writes a checkpoint whose replies follow a script: scripted_model.py GRANITE_FOLDER NEW_FOLDER

A model that can drive a coding agent is too slow for a test. This one is a Llama whose layers add nothing, so each
token alone decides the next. Its template is Granite's, followed by a cue token that is chosen from the rendered
prompt. The server needs no test hook, and the agents' requests reach it unchanged.
"""

import json
import math
import struct
import sys
from itertools import pairwise
from pathlib import Path

TASK = "Open note.txt for me."
LONG_TASK = "Open note.txt again and again, until your history is compacted."
SECRET = "heron-4711"
ANSWER = "I have read the note."
SUMMARY = "<summary>We kept opening one note.</summary>"
ANSWER_AFTER_SUMMARY = "I have a summary of the rest, and the note."

CONTEXT = 131_072
WIDTH, HEADS, HEAD_WIDTH = 64, 2, 64


def call(name: str, **arguments: str) -> list[str]:
    """The marker is part of the first token, since a token of its own could lead to one call only."""
    return [f'<tool_call>[{{"name": "{name}", ', f'"arguments": {json.dumps(arguments)}}}]']


# The first condition that holds gives the reply's tokens. An agent that wants a summary offers no tools.
SCRIPT = [
    ("not tools", [SUMMARY]),
    (f"'{SECRET}' in unanswered and 'We kept opening' in prompt", [ANSWER_AFTER_SUMMARY]),
    (f"'{SECRET}' in unanswered and '{LONG_TASK}' not in prompt", [ANSWER]),
    (
        "'functions__exec' in prompt",
        call("functions__exec", input="text(await tools.exec_command({cmd:'cat note.txt'}))"),
    ),
    ("'exec_command' in prompt", call("exec_command", cmd="cat note.txt")),
    ("true", call("read", filePath="note.txt")),
]


def cue(rule: int) -> str:
    return f"<|cue_{rule}|>"


def template(granite: str) -> str:
    branches = "{% elif ".join(f"{condition} %}}{cue(rule)}" for rule, (condition, _) in enumerate(SCRIPT))
    return (
        "{% set prompt %}" + granite + "{% endset %}{{ prompt }}{% if add_generation_prompt %}"
        "{% set unanswered = prompt.split('<|start_of_role|>assistant')[-2] %}"
        "{% if " + branches + "{% endif %}{% endif %}"
    )


def weights(following: dict[int, int], vocabulary: int) -> bytes:
    """Each token of the script gets an axis of its own, which the head turns into the token that follows it."""
    layer, heads = "model.layers.0", HEADS * HEAD_WIDTH
    shapes = {
        "model.embed_tokens": [vocabulary, WIDTH],
        "lm_head": [vocabulary, WIDTH],
        "model.norm": [WIDTH],
        f"{layer}.input_layernorm": [WIDTH],
        f"{layer}.post_attention_layernorm": [WIDTH],
        f"{layer}.self_attn.o_proj": [WIDTH, heads],
        **{f"{layer}.self_attn.{name}_proj": [heads, WIDTH] for name in "qkv"},
        **{f"{layer}.mlp.{name}_proj": [WIDTH, WIDTH] for name in ("gate", "up", "down")},
    }
    tensors = {name: bytearray(4 * math.prod(shape)) for name, shape in shapes.items()}
    for axis, (token, after) in enumerate(following.items()):
        struct.pack_into("<f", tensors["model.embed_tokens"], 4 * (token * WIDTH + axis), 1)
        struct.pack_into("<f", tensors["model.norm"], 4 * axis, 1)
        # So far ahead that no temperature draws another token.
        struct.pack_into("<f", tensors["lm_head"], 4 * (after * WIDTH + axis), 100)
    index, start = {}, 0
    for name, data in tensors.items():
        index[f"{name}.weight"] = {"dtype": "F32", "shape": shapes[name], "data_offsets": [start, start + len(data)]}
        start += len(data)
    header = json.dumps(index).encode()
    return b"".join([struct.pack("<Q", len(header)), header, *tensors.values()])


def write(granite: Path, folder: Path) -> None:
    tokenizer = json.loads((granite / "tokenizer.json").read_text())
    settings = json.loads((granite / "tokenizer_config.json").read_text())
    added = tokenizer["added_tokens"]

    def token(text: str) -> int:
        if all(entry["content"] != text for entry in added):
            added.append(added[-1] | {"id": added[-1]["id"] + 1, "content": text, "special": False})
        return next(entry["id"] for entry in added if entry["content"] == text)

    following: dict[int, int] = {}
    end = token(settings["eos_token"])
    for rule, (_, reply) in enumerate(SCRIPT):
        following |= pairwise([token(cue(rule)), *map(token, reply), end])
    config = {
        "model_type": "llama",
        "vocab_size": added[-1]["id"] + 1,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "head_dim": HEAD_WIDTH,
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": False,
        "eos_token_id": end,
        "torch_dtype": "float32",
    }
    settings["chat_template"] = template(settings["chat_template"])
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in ("config", config), ("tokenizer", tokenizer), ("tokenizer_config", settings):
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "model.safetensors").write_bytes(weights(following, config["vocab_size"]))


if __name__ == "__main__":
    write(Path(sys.argv[1]), Path(sys.argv[2]))
