"""Whether a client wants to see the model's reasoning, and how reasoning travels where it is not shown."""

import base64
import enum
from collections.abc import Mapping
from typing import Any

from .errors import BadRequest

# Each server has its own field to hide reasoning or to turn it off. gpt-oss always reasons, so all of them hide it.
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
# The prefix of reasoning that is packed into `encrypted_content` or `signature`. Clients only send such values back, so
# ours are plain base64, and the prefix says so.
_PACKED = "plain.v1."


class ReasoningDisplay(enum.Enum):
    SHOWN = enum.auto()
    PACKED = enum.auto()  # sent only as an opaque value, for the client to send back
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
    """The reasoning in a value that `packed` made. Empty for another server's value, which cannot be read."""
    if not isinstance(value, str) or not value.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(value[len(_PACKED) :], b"-_", True).decode()
    except ValueError:
        raise BadRequest(field, "was changed. Send it back as it came.") from None
