"""Requests in Anthropic's dialect, which shares the key `messages` with chat."""

from typing import Any

_OWN_FIELDS = {"system", "stop_sequences", "output_config", "output_format", "anthropic_version"}
_OWN_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document")
_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


def is_anthropic(body: dict[str, Any]) -> bool:
    """A body that both dialects could read is taken for chat."""
    tools, messages = _objects(body.get("tools")), _objects(body.get("messages"))
    if any("function" in tool for tool in tools) or any(
        message.keys() & {"tool_calls", "tool_call_id"} for message in messages
    ):
        return False
    blocks = [block for message in messages for block in _objects(message.get("content"))]
    return bool(
        body.keys() & _OWN_FIELDS
        or any("name" in tool for tool in tools)
        or _choice(body)
        or any(block.get("type") in _OWN_BLOCKS for block in blocks)
    )


def in_chats_terms(body: dict[str, Any]) -> dict[str, Any]:
    """The body, with what a verdict depends on under chat's names."""
    has_format = _field(body, "output_config", "format") or body.get("output_format")
    return body | {
        "tools": [tool | {"parameters": tool.get("input_schema")} for tool in _objects(body.get("tools"))],
        "tool_choice": _choice(body),
        "response_format": {"type": "json_schema"} if has_format else None,
        "thinking_token_budget": _field(body, "thinking", "budget_tokens"),
    }


def _choice(body: dict[str, Any]) -> str | None:
    return _CHOICES.get(str(_field(body, "tool_choice", "type")))


def _field(body: dict[str, Any], holder: str, name: str) -> Any:
    return body[holder].get(name) if isinstance(body.get(holder), dict) else None


def _objects(given: Any) -> list[dict[str, Any]]:
    return [item for item in given if isinstance(item, dict)] if isinstance(given, list) else []
