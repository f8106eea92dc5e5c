"""Writes what transformers renders with each chat template of the installed `trl` package.

Usage: renderings.py OUT.json
"""

import json
import sys
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

Json = dict[str, Any]

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
WEATHER: Json = {
    "name": "get_weather",
    "description": "Météo <b>now</b> & 'later', in \"°C\"",
    "parameters": {
        "type": "object",
        "properties": {
            "town": {"type": "string", "description": "A town's name"},
            "days": {"type": "number", "description": "How far", "minimum": 1e-05, "default": 2.0},
            "unit": {"type": "string", "description": "Scale", "enum": ["c", "f"], "default": None},
            "extra": {"type": "array", "description": "More", "items": {"type": "string"}, "examples": []},
        },
        "required": ["town"],
        "additionalProperties": False,
    },
}
ARGUMENTS = {"town": 'Besançon\n"centre"', "days": 1.5, "extra": ["a", {"b": None}], "exact": True}


def say(role: str, content: Any, **rest: Any) -> Json:
    return {"role": role, "content": content, **rest}


def call(call_id: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": "get_weather", "arguments": ARGUMENTS}}


def result(call_id: str) -> Json:
    return say("tool", '{"sky": "clear ☀"}', name="get_weather", tool_call_id=call_id)


def text(words: str) -> Json:
    return {"type": "text", "text": words}


SYSTEM = say("system", "Be brief.")
USER = say("user", " Héllo, <world>!\n")
TOOLS = [{"type": "function", "function": WEATHER}]
CALLED = [USER, say("assistant", "", tool_calls=[call("abc123456")]), result("abc123456")]
TWO_CALLS = say("assistant", "Checking.", tool_calls=[call("abc123456"), call("def123456")])
THOUGHT = say("assistant", "Hi.", reasoning_content="They greet me.")
IMAGE = {"type": "image"}
CHATS: dict[str, Json] = {
    "one message": {"messages": [USER]},
    "several turns": {"messages": [SYSTEM, USER, say("assistant", "Hi."), say("user", "Again")]},
    "closed": {"messages": [USER, say("assistant", "Hi.")], "add_generation_prompt": False},
    "continued": {
        "messages": [USER, say("assistant", "Well, ")],
        "add_generation_prompt": False,
        "continue_final_message": True,
    },
    "reasoning": {"messages": [USER, THOUGHT, say("user", "Again"), THOUGHT], "add_generation_prompt": False},
    "thinking off": {"messages": [USER], "kwargs": {"enable_thinking": False}},
    "tools": {"messages": [SYSTEM, USER], "tools": TOOLS},
    "tool result": {"messages": CALLED, "tools": TOOLS},
    "tool history": {"messages": [*CALLED, say("assistant", "Clear."), say("user", "Thanks")], "tools": TOOLS},
    "parallel calls": {"messages": [USER, TWO_CALLS, result("abc123456"), result("def123456")], "tools": TOOLS},
    "images": {"messages": [say("user", [IMAGE, text("This"), IMAGE]), say("assistant", "Hi."), USER]},
}


def render(template: str, chat: Json, messages: list[Json]) -> str:
    rendered, _ = render_jinja_template(
        [messages],
        tools=chat.get("tools"),
        chat_template=template,
        add_generation_prompt=chat.get("add_generation_prompt", True),
        continue_final_message=chat.get("continue_final_message", False),
        **TOKENS,
        **chat.get("kwargs", {}),
    )
    return str(rendered[0])


def with_parts(messages: list[Json]) -> list[Json]:
    return [{**m, "content": [text(m["content"])]} if isinstance(m["content"], str) else m for m in messages]


def with_text_arguments(messages: list[Json]) -> list[Json]:
    copy: list[Json] = json.loads(json.dumps(messages))
    for message in copy:
        for made in message.get("tool_calls", []):
            made["function"]["arguments"] = json.dumps(ARGUMENTS, ensure_ascii=False)
    return copy


def expected(template: str, chat: Json) -> str | None:
    """The rendering of the first spelling of the chat that the template takes without losing any of it."""
    messages = chat["messages"]
    needed = ["Héllo"]
    needed += ["Be brief."] if SYSTEM in messages else []
    needed += ["clear"] if any(message["role"] == "tool" for message in messages) else []
    needed += ["Besan"] if any("tool_calls" in message for message in messages) else []
    for spelling in (messages, with_text_arguments(messages), with_parts(messages)):
        try:
            rendered = render(template, chat, spelling)
        except Exception:  # noqa: BLE001, S112 (templates raise errors of every kind)
            continue
        # A text-only template prints a list of parts as Python source.
        if all(words in rendered for words in needed) and "{'type': 'text'" not in rendered:
            return rendered
    return None


def main() -> None:
    folder = Path(str(distribution("trl").locate_file("trl/chat_templates")))
    templates = []
    for path in sorted(folder.glob("*.jinja")):
        source = path.read_text(encoding="utf-8")
        renderings = {name: expected(source, chat) for name, chat in CHATS.items()}
        shows_tools = "get_weather" in (renderings["tools"] or "")
        templates.append({"name": path.stem, "source": source, "renderings": renderings, "shows_tools": shows_tools})
    Path(sys.argv[1]).write_text(json.dumps({"tokens": TOKENS, "chats": CHATS, "templates": templates}))


if __name__ == "__main__":
    main()
