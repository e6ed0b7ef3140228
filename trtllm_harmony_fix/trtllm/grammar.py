"""The grammar of an engine request: upstream's for `response_format`, corrected, or ours for a call written again."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from ..harmony.prompt import JsonFormat
from ..harmony.tokens import CALL, MARKERS
from ..turn.engine import Submission

_MAX_DEPTH = 32
_FINAL = "<|channel|>final"
_ANSWER_HEADERS = [
    f"{_FINAL}{content_type}<|message|>" for content_type in ("", " <|constrain|>json", "<|constrain|>json", " json")
]


def fitted(guided: Any, answer_format: JsonFormat | None, submission: Submission) -> Any:
    """A grammar starts afresh with each engine request, at the end of its prompt."""
    if guided is None:
        return None
    content = _constraint_on_answer(guided)
    if submission.answer == "begun":
        return None  # it cannot start in the middle; the answer is still checked at its end
    guided = copy.copy(guided)
    if content is None:
        if answer_format and getattr(guided, "json", None) is not None:
            guided.json = answer_format.schema
        return guided
    if answer_format:
        content = {"type": "json_schema", "json_schema": answer_format.schema}
    if submission.answer == "ahead":
        # The trigger leaves out <|start|>assistant, which the prompt may already hold.
        tags = [{"type": "tag", "begin": header, "content": content, "end": ""} for header in _ANSWER_HEADERS]
        content = {"type": "triggered_tags", "triggers": [_FINAL], "tags": tags, "stop_after_first": True}
    guided.structural_tag = json.dumps({"type": "structural_tag", "format": content})
    return guided


def starts_at_the_answer(guided: Any) -> bool:
    return _constraint_on_answer(guided) is not None


def _constraint_on_answer(guided: Any) -> Any:
    """What upstream wrapped to start at the final channel. None for any other grammar, which is left as it is."""
    tag = json.loads(getattr(guided, "structural_tag", None) or "{}").get("format") or {}
    tags = tag.get("tags") or []
    is_upstreams = tag.get("triggers") == [f"<|start|>assistant{_ANSWER_HEADERS[0]}"] and len(tags) == 1
    return tags[0]["content"] if is_upstreams and tag.get("stop_after_first") and not tags[0].get("end") else None


def for_call(guided_class: Any, backend: str, schema: Mapping[str, Any]) -> Any:
    """For a prompt that ends in a call's header. Only xgrammar can be told that <|call|> comes last."""
    schema = _outline(schema) | {"type": "object"}
    if backend != "xgrammar":
        return guided_class(json=schema)
    content = {"type": "json_schema", "json_schema": schema}
    tag = {"type": "tag", "begin": "", "content": content, "end": MARKERS[CALL]}
    return guided_class(structural_tag=json.dumps({"type": "structural_tag", "format": tag}))


def _outline(schema: Any, depth: int = 0) -> dict[str, Any]:
    """The names, types and choices of a schema. A grammar must never forbid a value that the schema allows.

    xgrammar does so for the rest: a string with a length limit, for one, may hold no line break.
    """
    if not isinstance(schema, Mapping) or schema.get("nullable") or depth > _MAX_DEPTH:
        return {}
    outline = {key: schema[key] for key in ("type", "enum", "const", "$ref") if key in schema}
    for key in ("properties", "$defs", "definitions"):
        if isinstance(members := schema.get(key), Mapping):
            outline[key] = {name: _outline(member, depth + 1) for name, member in members.items()}
    if isinstance(schema.get("items"), Mapping) and "prefixItems" not in schema:
        outline["items"] = _outline(schema["items"], depth + 1)
    if "properties" in outline:
        required = [name for name in _listed(schema.get("required")) if isinstance(name, str)]
        outline["properties"] |= {name: {} for name in required if name not in outline["properties"]}
        is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
        outline |= {"required": required, "additionalProperties": not is_closed}
    elif depth and (choices := _listed(schema.get("anyOf") or schema.get("oneOf"))):
        outline["anyOf"] = [_outline(choice, depth + 1) for choice in choices]
    return outline


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
