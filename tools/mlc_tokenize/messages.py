"""Brings the messages of OpenAI, ShareGPT and transformers into the form that templates take."""

import json
from collections.abc import Sequence
from typing import Any

from .problems import BadRecord

Message = dict[str, Any]

ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
}
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


def trained_turns(messages: list[Message]) -> list[int]:
    return [i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)]


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Of the start that two texts, or two conversations, have in common."""
    differing = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def as_text(value: Any, what: str) -> str:
    if type(value) is int:  # the answer to a sum
        return str(value)
    if not isinstance(value, str):
        raise BadRecord(f"{what} must be text, and is {value!r:.40}")
    return value


def decoded(value: Any, what: str) -> Any:
    """Tables keep lists and objects as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"{what} must be JSON, and is {value!r:.40}: {error}") from None


def objects(value: Any, what: str) -> list[dict[str, Any]]:
    """One object stands for a list of it."""
    value = decoded(value, what)
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise BadRecord(f"{what} must be a list of objects, and is {value!r:.40}")
    return items


def as_function(item: dict[str, Any], what: str) -> dict[str, Any]:
    """A tool, or a call of one, with its name under "function"."""
    if "function" not in item:
        own = {key: value for key, value in item.items() if key not in ("id", "type")}
        item = {"type": "function", "function": own} | ({"id": item["id"]} if "id" in item else {})
    if not isinstance(item["function"], dict) or not isinstance(item["function"].get("name"), str):
        raise BadRecord(f"{what} has no name")
    return item


def as_tools(value: Any) -> list[dict[str, Any]]:
    return [as_function(tool, "a tool") for tool in objects(value or [], "'tools'")]


def as_call(call: dict[str, Any]) -> dict[str, Any]:
    call = as_function(call, "a tool call")
    return call | {"function": call["function"] | {"arguments": arguments(call) or {}}}


def arguments(call: dict[str, Any]) -> Any:
    return call["function"].get("arguments")


def with_decoded_arguments(message: Message) -> Message:
    calls = [
        call
        | {"function": call["function"] | {"arguments": decoded(arguments(call), "'arguments'")}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


def as_content(value: Any, what: str) -> str:
    if not isinstance(value, list):
        return as_text(value, what)
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        raise BadRecord(f"{what} has a part that is not text")
    return "".join(as_text(part.get("text"), what) for part in value)


def as_message(given: dict[str, Any], what: str) -> Message:
    names = {"from": "role", "value": "content", "function_call": "tool_calls"}
    message = {names.get(key, key): value for key, value in given.items() if value is not None}
    if "role" not in message:
        raise BadRecord(f"{what} has no 'role' or 'from'")
    role = as_text(message["role"], f"the role of {what}").strip().lower()
    if role == "function_call":
        role, message["tool_calls"] = "assistant", message.pop("content", None)
    message["role"] = role = ROLES.get(role, role)
    if role not in KNOWN_ROLES:
        raise BadRecord(f"{what} has the role {role!r}; use system, user, assistant or tool")
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [as_call(call) for call in objects(calls, "'tool_calls'")]
        message.setdefault("content", "")
    if "content" not in message:
        raise BadRecord(f"{what} has no 'content' or 'value'")
    if role == "tool" and isinstance(message["content"], dict | float):
        message["content"] = json.dumps(message["content"], ensure_ascii=False)
    message["content"] = as_content(message["content"], f"the content of {what}")
    if message.get("weight", 1) not in (0, 1):
        raise BadRecord(f"the weight of {what} must be 0 or 1")
    return message


def as_messages(value: Any, column: str, role: str | None = None) -> list[Message]:
    """With a role, the column may also be the text of one message."""
    if role and not isinstance(value, list | dict):
        return [{"role": role, "content": as_text(value, repr(column))}]
    given = objects(value, repr(column))
    return [as_message(item, f"message {i} of {column!r}") for i, item in enumerate(given, 1)]
