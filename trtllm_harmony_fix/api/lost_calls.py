"""Recognises a reply that has no tool call although its text holds the markup of one."""

import json
import re
from collections.abc import Iterator
from typing import Any

_BAR = "[|\N{FULLWIDTH VERTICAL LINE}]"
CALL_MARKUP = re.compile(
    rf"</?(?:\w+:)?tool_call>|<function=|<TOOLCALL>|\[TOOL_CALLS\]|<{_BAR}(?:python_tag|tool.call|DSML)|to=functions\."
)
_TEXT_KEYS = ("content", "reasoning_content", "text")


def offers_tools(request: bytes) -> bool:
    fields = _parsed(request) if b'"tools"' in request else None
    return isinstance(fields, dict) and bool(fields.get("tools")) and fields.get("tool_choice") != "none"


def lost_call_in(reply: bytes) -> str | None:
    """The id of such a reply, of either API, whole or streamed."""
    events = [line[5:] for line in reply.split(b"\n") if line.startswith(b"data:")] or [reply]
    reply_id, texts = None, []
    for node in _objects([_parsed(event) for event in events]):
        if node.get("tool_calls") or node.get("type") == "function_call":
            return None
        reply_id = reply_id or node.get("id")
        texts += [text for key in _TEXT_KEYS if isinstance(text := node.get(key), str)]
    return str(reply_id or "unknown") if CALL_MARKUP.search("".join(texts)) else None


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _objects(item)
    elif isinstance(value, dict):
        yield value
        for key in ("choices", "delta", "message", "response", "output", "content"):
            yield from _objects(value.get(key))


def _parsed(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None  # such as [DONE]; what is not JSON is not ours to judge
