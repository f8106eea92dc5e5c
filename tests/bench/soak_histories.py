"""The soak's agent histories, in all three protocols. Each must be answered, whatever part of it is sent."""

import random

from server import CHAT, Json, Server
from soak_usual import chat

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
ARGUMENTS = '{"path": "notes.txt"}'


def words(chance: random.Random) -> str:
    return str(chat(chance)["messages"][0]["content"][0]["text"][:60])


def some(chance: random.Random, steps: list[list[Json]]) -> list[Json]:
    """Compaction and interruptions leave an agent's steps in any order."""
    return [item for step in chance.choices(steps, k=chance.randint(1, 5)) for item in step]


def chat_history(server: Server, chance: random.Random) -> None:
    def said(role: str) -> Json:
        return {"role": role, "content": [{"type": "text", "text": words(chance)} for _ in range(2)]}

    call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": ARGUMENTS}}
    custom = {"id": "c1", "type": "custom", "custom": {"name": "patch", "input": words(chance)}}
    result = said("tool") | {"tool_call_id": "c1"}
    steps: list[list[Json]] = [
        [said("user"), said("user")],
        [said("developer")],
        [said("assistant") | {"reasoning_content": words(chance)}],
        [{"role": "assistant", "content": "", "tool_calls": [call]}, result],
        [{"role": "assistant", "content": None, "tool_calls": [custom]}, result],
    ]
    body = {
        "messages": [said("system"), said("user"), *some(chance, steps), said("user")],
        "tools": [{"type": "function", "function": {"name": "read", "parameters": PARAMETERS}}],
        # `auto` needs a template with a place for tools.
        "tool_choice": chance.choice(["none", "required"]),
        "max_tokens": 8,
    }
    assert list(server.stream(CHAT, body))[-1]["choices"][0]["finish_reason"]


def responses_history(server: Server, chance: random.Random) -> None:
    def said(role: str) -> Json:
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": words(chance)}]}

    def exchange(kind: str, **call: str) -> list[Json]:
        output = chance.choice([words(chance), said("user")["content"]])
        return [{"type": kind, "call_id": "c1", **call}, {"type": f"{kind}_output", "call_id": "c1", "output": output}]

    tools = [{"type": "function", "name": "read", "parameters": PARAMETERS}, {"type": "custom", "name": "patch"}]
    search = {"call_id": "c2", "execution": "client"}
    steps: list[list[Json]] = [
        [said("user"), said("user")],
        [said("developer")],
        [{"type": "reasoning", "summary": [], "encrypted_content": "AAAA"}],
        [{"type": "web_search_call", "id": "w1", "status": "completed", "action": {"type": "search", "query": "mill"}}],
        [
            {"type": "tool_search_call", "arguments": {"query": "mill"}} | search,
            {"type": "tool_search_output", "tools": []} | search,
        ],
        exchange("function_call", name="read", arguments=ARGUMENTS),
        exchange("custom_tool_call", name="patch", input=words(chance)),
    ]
    items = [said("developer"), said("user"), *some(chance, steps), said("user")]
    added = {"type": "additional_tools", "role": "developer", "tools": tools}
    bodies: list[Json] = [{"input": items, "tools": tools}, {"input": [added, *items]}]
    options = {"tool_choice": chance.choice(["none", "required"]), "max_output_tokens": 8}
    assert server.post(RESPONSES, chance.choice(bodies) | options)["status"] in ("completed", "incomplete")


def messages_history(server: Server, chance: random.Random) -> None:
    def text() -> Json:
        return {"type": "text", "text": words(chance)}

    def exchange(block: Json) -> list[Json]:
        thought = {"type": "thinking", "thinking": words(chance), "signature": ""}
        call = {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "notes.txt"}}
        result = {"type": "tool_result", "tool_use_id": "c1", "content": [block]}
        return [{"role": "assistant", "content": [thought, call]}, {"role": "user", "content": [result, text()]}]

    steps: list[list[Json]] = [
        [{"role": "user", "content": [text(), text()]}],
        [{"role": "system", "content": words(chance)}],
        exchange(text()),
        exchange({"type": "tool_reference", "tool_name": "read"}),
        exchange({"type": "search_result", "source": "notes.txt", "title": "Notes", "content": [text()]}),
        exchange({"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBE"}}),
    ]
    billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version={chance.randbytes(3).hex()};"}
    body = {
        "system": [billing, text()],
        "messages": [{"role": "user", "content": words(chance)}, *some(chance, steps)],
        "tools": [{"name": "read", "input_schema": PARAMETERS}],
        "tool_choice": {"type": chance.choice(["none", "any"])},
        "max_tokens": 8,
    }
    assert server.post(MESSAGES, body)["stop_reason"]


def half_an_emoji(server: Server, chance: random.Random) -> None:
    cut = chance.choice(["done \ud83c", "\udf19 begun", "\ud83c\ud83c"])
    assert server.post(CHAT, chat(chance, {"type": "text", "text": cut}))["usage"]["completion_tokens"]
