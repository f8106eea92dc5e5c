"""Writes the reply with which each chat template of the installed `trl` package spells a call, if it spells one.

Usage: own_calls.py OUT.json
"""

import json
import re
import sys
from importlib.metadata import distribution
from os.path import commonprefix
from pathlib import Path

from renderings import ARGUMENTS, TOOLS, USER, Json, call, render, say, with_parts, with_text_arguments

CHAT: Json = {"messages": [USER], "tools": TOOLS}


def reply(template: str) -> str | None:
    """What a model would write after the generation prompt, to make the call as its template shows it."""
    messages = [USER, say("assistant", "", tool_calls=[call("abc123456")])]
    for spelling in (messages, with_text_arguments(messages), with_parts(messages)):
        try:
            prompt = render(template, CHAT, spelling[:1])
            whole = render(template, {**CHAT, "add_generation_prompt": False}, spelling)
        except Exception:  # noqa: BLE001, S112 (templates raise errors of every kind)
            continue
        if "Besan" not in whole:
            continue
        prompt, whole = (text[text.rindex("Héllo") :] for text in (prompt, whole))
        # The two may differ inside a marker.
        shared = re.sub(r"<[^<>]*$", "", commonprefix([prompt, whole]))
        written = whole[len(shared) :]
        is_open = prompt.rstrip().endswith("<think>") and "</think>" not in written
        return "</think>" + written if is_open else written
    return None


def main() -> None:
    folder = Path(str(distribution("trl").locate_file("trl/chat_templates")))
    templates = []
    for path in sorted(folder.glob("*.jinja")):
        source = path.read_text(encoding="utf-8")
        if written := reply(source):
            templates.append({"name": path.stem, "source": source, "reply": written})
    Path(sys.argv[1]).write_text(json.dumps({"chat": CHAT, "arguments": ARGUMENTS, "templates": templates}))


if __name__ == "__main__":
    main()
