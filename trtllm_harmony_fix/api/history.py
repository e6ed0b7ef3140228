"""Reads the earlier turns of a conversation, in the many forms that clients send, into one plain form for each API."""

import json
from typing import Any

from .errors import BadRequest
from .options import Fields, get, objects, tool_name
from .responses_items import FREE_FORM_PARAMETER
from .responses_options import flat_name

Entry = dict[str, Any]


def text_of(content: Any) -> str:
    """gpt-oss reads only text. Anything else leaves a mark, so that the model knows that something was there."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(p, str) or (isinstance(p, dict) and _is_part(p)) for p in content):
        return "\n".join(part if isinstance(part, str) else _part_text(part) for part in content)
    return json.dumps(content, ensure_ascii=False)


def _is_part(part: Fields) -> bool:
    return isinstance(part.get("type"), str) or isinstance(part.get("text"), str)


def _part_text(part: Fields) -> str:
    text = part.get("text", part.get("refusal"))
    return text if isinstance(text, str) else f"[{part.get('type')} omitted]"


def chat_messages(fields: Fields) -> list[Entry]:
    return [_chat_message(message, f"messages[{index}]") for index, message in enumerate(objects(fields, "messages"))]


def _chat_message(given: Fields, within: str) -> Entry:
    if not (role := get(given, "role", str, within)):
        raise BadRequest(f"{within}.role", "is missing.")
    message: Entry = {"role": "tool" if role == "function" else role, "content": text_of(given.get("content"))}
    message |= {key: value for key in ("name", "tool_call_id") if (value := get(given, key, str, within))}
    if role != "assistant":
        return message
    message["content"] = message["content"] or text_of(given.get("refusal"))
    # Replies carry it under both names, and upstream would render each.
    if reasoning := text_of(given.get("reasoning") or given.get("reasoning_content")):
        message["reasoning"] = reasoning
    calls = objects(given, "tool_calls")
    if calls or not message["content"].strip():  # upstream fails on a message that has neither key nor text
        message["tool_calls"] = [_chat_call(call, f"{within}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _chat_call(call: Fields, within: str) -> Entry:
    function = get(call, "function", dict, within) or {}
    plain = {"name": tool_name(function, f"{within}.function"), "arguments": text_of(function.get("arguments")) or "{}"}
    return {"id": get(call, "id", str, within) or "", "type": "function", "function": plain}


def responses_input(fields: Fields) -> list[Entry]:
    """Messages, reasoning, function calls and their outputs: the four kinds of item that upstream can render."""
    if isinstance(text := fields.get("input"), str):
        return [{"type": "message", "role": "user", "content": text}]
    if not isinstance(text, list):
        raise BadRequest("input", "must be a string or an array of items.")
    read = (_item(item, f"input[{index}]") for index, item in enumerate(objects(fields, "input")))
    items, call_follows = [item for item in read if item], False
    for item in reversed(items):
        if item["type"] == "message" and item["role"] == "assistant":
            item["phase"] = "commentary" if call_follows else "final_answer"
        elif item["type"] != "reasoning":
            call_follows = item["type"] == "function_call"
    return items


def _item(item: Fields, within: str) -> Entry | None:
    kind = get(item, "type", str, within) or "message"
    if kind == "message":
        if (role := item.get("role")) not in ("user", "assistant", "system", "developer"):
            raise BadRequest(f"{within}.role", "must be user, assistant, system or developer.")
        return {"type": "message", "role": role, "content": text_of(item.get("content"))}
    if kind == "reasoning":
        return _reasoning(text_of(item.get("content") or item.get("summary")))
    if kind == "web_search_call":
        return _reasoning(f"Web search: {text_of(item.get('action'))}")
    if kind not in ("function_call", "custom_tool_call", "function_call_output", "custom_tool_call_output"):
        raise BadRequest(
            f"{within}.type", f"is {kind!r}, which cannot be shown to gpt-oss. Send the item's text instead."
        )
    if not (call_id := get(item, "call_id", str, within)):
        raise BadRequest(f"{within}.call_id", "is missing.")
    if kind.endswith("_output"):
        return {"type": "function_call_output", "call_id": call_id, "output": text_of(item.get("output"))}
    return {"type": "function_call", "call_id": call_id, **as_function(item, within)}


def as_function(call: Fields, within: str = "") -> Entry:
    """A call's name and arguments as the model knows them."""
    arguments = {FREE_FORM_PARAMETER: call["input"]} if "input" in call else call.get("arguments")
    name = flat_name(tool_name(call, within), get(call, "namespace", str, within))
    return {"name": name, "arguments": text_of(arguments) or "{}"}


def _reasoning(text: str) -> Entry | None:
    return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]} if text else None
