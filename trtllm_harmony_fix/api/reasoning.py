"""Whether a client wants to see the model's reasoning, and how reasoning travels where it is not shown."""

import base64
import enum
from collections.abc import Mapping
from typing import Any

from .errors import BadRequest

# Each server has its own way to hide reasoning or turn it off. gpt-oss reasons anyway, so both hide it here.
_HIDING_VALUES = {
    "include_reasoning": "false",
    "reasoning_format": "hidden",
    "reasoning.exclude": "true",
    "reasoning.enabled": "false",
    "reasoning.effort": "none",
    "reasoning_effort": "none",
    "disable_reasoning": "true",
    "thinking.display": "omitted",
    "thinking.type": "disabled",
    "think": "false",
    "enable_thinking": "false",
    "chat_template_kwargs.enable_thinking": "false",
    "chat_template_kwargs.thinking": "false",
    "chat_template_kwargs.reasoning_effort": "none",
}
# `encrypted_content` and `signature` only have to come back intact. Ours say that they are not encrypted.
_PACKED = "plain.v1."


class ReasoningDisplay(enum.Enum):
    SHOWN = enum.auto()
    PACKED = enum.auto()  # only as a value for the client to send back
    LEFT_OUT = enum.auto()


def hides_reasoning(body: Mapping[str, Any]) -> bool:
    for path, hiding in _HIDING_VALUES.items():
        value: Any = body
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if isinstance(value, bool | str) and str(value).lower() == hiding:
            return True
    return False


def packed(reasoning: str) -> str:
    return _PACKED + base64.urlsafe_b64encode(reasoning.encode()).decode()


def unpacked(value: Any, field: str) -> str:
    """Empty for another server's value, which cannot be read."""
    if not isinstance(value, str) or not value.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(value[len(_PACKED) :], b"-_", True).decode()
    except ValueError:
        raise BadRequest(field, "was changed. Send it back as it came.") from None
