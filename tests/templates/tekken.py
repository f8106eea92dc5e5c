"""Writes a `tekken.json` for each version of Mistral's chat format, and the tokens that `mistral-common` gives.

Usage: tekken.py FOLDER
"""

import json
import random
import sys
from importlib.metadata import distribution
from pathlib import Path

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from renderings import CHATS, Json, call, result, say, with_text_arguments

WORDS = [
    *[
        "camelCase",
        "HTTPServer",
        "don't",
        "I'LL",
        "Besançon",
        "e\u0301",
        "ǅ",
        "naïve",
        "Привет",
        "你好，世界",
        "こんにちは",
    ],
    *[
        "مرحبا",
        "हिन्दी",
        "😀",
        "👩‍💻",
        "12345",
        "3.14",
        "a/b",
        "://",
        "</",
        "====",
        "aaaaaaaaa",
        "def f(x):",
        "\x00",
        "\x7f",
    ],
    *[" ", " ", "   ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u2003"],
]
CALLS = [
    say("assistant", "", tool_calls=[call("abc123456"), call("def123456")]),
    result("abc123456"),
    result("def123456"),
]
COMPARED: list[Json] = [
    *(CHATS[name] for name in ("one message", "several turns", "tools")),
    {
        **CHATS["tools"],
        "messages": [say("user", "[INST] typed"), *CALLS, say("assistant", "Clear. "), say("user", "So")],
    },
]


def with_plain_results(messages: list[Json]) -> list[Json]:
    """Version 3 parses a result that is JSON, which a template cannot."""
    return [{**message, "content": "clear ☀"} if message["role"] == "tool" else message for message in messages]


def write(folder: Path, tekken: Json, texts: list[str]) -> Json:
    folder.mkdir()
    path = folder / "tekken.json"
    path.write_text(json.dumps(tekken))
    tokenizer = MistralTokenizer.from_file(path)
    chats = []
    for chat in COMPARED:
        messages = with_plain_results(chat["messages"])
        request = ChatCompletionRequest.from_openai(with_text_arguments(messages), tools=chat.get("tools"))
        chats.append({**chat, "messages": messages, "tokens": tokenizer.encode_chat_completion(request).tokens})
    plain = tokenizer.instruct_tokenizer.tokenizer
    encoded = [{"text": text, "tokens": plain.encode(text, bos=True, eos=False)} for text in texts]
    return {"folder": str(folder), "size": plain.n_words, "chats": chats, "texts": encoded}


def main() -> None:
    out = Path(sys.argv[1])
    package = Path(str(distribution("mistral-common").locate_file("mistral_common")))
    real: Json = json.loads((package / "data" / "tekken_240718.json").read_text(encoding="utf-8"))
    rng = random.Random(1)
    texts = ["".join(rng.choices(WORDS, k=30)) for _ in range(200)]
    texts.append(
        (package / "tokens" / "tokenizers" / "base.py").read_text(encoding="utf-8").replace("[", "(").replace("<", "(")
    )
    cases = [write(out / "v3", real, texts)]

    # The package has no later file, so these have the start of the same vocabulary.
    names = [control["token_str"].value for control in Tekkenizer.DEPRECATED_SPECIAL_TOKENS] + ["[ARGS]", "[CALL_ID]"]
    controls = [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)]
    for version in ("v7", "v11", "v13"):
        config = {**real["config"], "version": version, "default_vocab_size": 3000, "default_num_special_tokens": 100}
        tekken = {"config": config, "vocab": real["vocab"][:4000], "special_tokens": controls}
        cases.append(write(out / version, tekken, texts[:20]))
    (out / "cases.json").write_text(json.dumps(cases))


if __name__ == "__main__":
    main()
