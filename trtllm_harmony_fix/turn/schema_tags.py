"""Builds xgrammar's structural tags, which say where in a turn a grammar applies."""

from typing import Any

from ..harmony.tokens import CALL, MARKERS

Format = dict[str, Any]

_FINAL = "<|channel|>final"  # without <|start|>assistant, which the prompt may already hold
_CONTENT_TYPES = ("", " <|constrain|>json", "<|constrain|>json", " json")


def at_the_answer(content: Format) -> Format:
    """A format that applies `content` to the final answer.

    One tag covers every form of the header, because the engine compiles each tag's content anew.
    """
    endings = [{"type": "const_string", "value": f"{content_type}<|message|>"} for content_type in _CONTENT_TYPES]
    rest = {"type": "sequence", "elements": [{"type": "or", "elements": endings}, content]}
    tag = {"type": "tag", "begin": _FINAL, "content": rest, "end": ""}
    return {"type": "triggered_tags", "triggers": [_FINAL], "tags": [tag], "stop_after_first": True}


def as_arguments(content: Format) -> Format:
    """A format that applies `content` to a call's arguments, for a prompt that ends in the call's header."""
    return {"type": "tag", "begin": "", "content": content, "end": MARKERS[CALL]}
