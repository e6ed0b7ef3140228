"""Builds an engine request's grammar: upstream's for `response_format`, corrected, or ours for a retried tool call."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from ..turn.engine import Submission
from ..turn.schema_outline import outline
from ..turn.schema_tags import Format, as_arguments, at_the_answer

_UPSTREAMS_TRIGGER = "<|start|>assistant<|channel|>final<|message|>"


def fitted(guided: Any, submission: Submission) -> Any:
    """Adjusts upstream's grammar to the point where this engine request begins.

    The engine starts a grammar afresh with each request, at the end of its prompt.
    """
    if guided is None or submission.answer == "begun":
        return None  # a grammar cannot start in mid-answer; the answer is still checked at its end
    if (content := _constraint_on_answer(guided)) is None:
        return guided
    guided = copy.copy(guided)
    guided.structural_tag = _structural_tag(at_the_answer(content) if submission.answer == "ahead" else content)
    return guided


def for_answer(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The `response_format` to ask upstream for."""
    return {"type": "ebnf", "ebnf": outline(schema)}


def for_call(guided_class: Any, schema: Mapping[str, Any]) -> Any:
    content = {"type": "grammar", "grammar": outline(schema, only_objects=True)}
    return guided_class(structural_tag=_structural_tag(as_arguments(content)))


def starts_at_the_answer(guided: Any) -> bool:
    return _constraint_on_answer(guided) is not None


def _constraint_on_answer(guided: Any) -> Any:
    """The constraint inside a grammar that upstream wrapped to start at the final channel.

    None for any other grammar.
    """
    tag = json.loads(getattr(guided, "structural_tag", None) or "{}").get("format") or {}
    tags = tag.get("tags") or []
    is_upstreams = tag.get("triggers") == [_UPSTREAMS_TRIGGER] and len(tags) == 1
    return tags[0]["content"] if is_upstreams and tag.get("stop_after_first") and not tags[0].get("end") else None


def _structural_tag(tag_format: Format) -> str:
    return json.dumps({"type": "structural_tag", "format": tag_format})
