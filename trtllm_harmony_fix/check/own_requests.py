"""Reads the user's own request bodies, and tells which dialect each is in."""

from pathlib import Path
from typing import Any

from ..base.files import BadInput, json_values, read_text
from .battery import Api, Body, Scenario
from .replies import field_at

_ANTHROPIC_FIELDS = {"system", "stop_sequences", "output_config", "output_format", "anthropic_version"}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document")
_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


def read_own_requests(path: Path) -> list[Scenario]:
    """Reads a file of request bodies, one to a line or in an array, and makes a scenario of each."""
    scenarios = []
    for line, value in json_values(path, read_text(path)):
        for number, body in enumerate(value if isinstance(value, list) else [value], 1):
            if not isinstance(body, dict) or not body.keys() & {"messages", "input"}:
                raise BadInput.at(path, line, "a request body is an object with `messages` or `input`")
            name = f"line {line}, item {number}" if isinstance(value, list) else f"line {line}"
            api: Api = "responses" if "messages" not in body else "messages" if _is_anthropic(body) else "chat"
            choice = with_chat_fields(api, body).get("tool_choice")
            is_forced = choice == "required" or (isinstance(choice, dict) and choice.get("mode") != "auto")
            scenarios.append(Scenario(name, api, body, call_due=is_forced, may_be_cut=True))
    if not scenarios:
        raise BadInput.at(path, 1, "the file holds no request")
    return scenarios


def _is_anthropic(body: Body) -> bool:
    """Whether a body with `messages` is for Anthropic's API. A body that both APIs could read is taken for chat."""
    tools, messages = _objects(body.get("tools")), _objects(body.get("messages"))
    if any("function" in tool for tool in tools) or any(
        message.keys() & {"tool_calls", "tool_call_id"} for message in messages
    ):
        return False
    blocks = [block for message in messages for block in _objects(message.get("content"))]
    return bool(
        body.keys() & _ANTHROPIC_FIELDS
        or any("name" in tool for tool in tools)
        or _choice(body)
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )


def with_chat_fields(api: Api, body: Body) -> Body:
    """The body, with the fields that `classify` reads given under chat's names. Only a Messages body needs this."""
    if api != "messages":
        return body
    has_format = field_at(body, "output_config", "format") or body.get("output_format")
    return body | {
        "tools": [tool | {"parameters": tool.get("input_schema")} for tool in _objects(body.get("tools"))],
        "tool_choice": _choice(body),
        "response_format": {"type": "json_schema"} if has_format else None,
        "thinking_token_budget": field_at(body, "thinking", "budget_tokens"),
    }


def _choice(body: Body) -> str | None:
    return _CHOICES.get(str(field_at(body, "tool_choice", "type")))


def _objects(given: Any) -> list[Body]:
    return [item for item in given if isinstance(item, dict)] if isinstance(given, list) else []
