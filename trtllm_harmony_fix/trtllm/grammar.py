"""Corrects the grammar that upstream builds from `response_format`, and moves its start when a turn is resumed."""

import copy
import json
from typing import Any

from ..harmony.prompt import JsonFormat
from ..turn.engine import Submission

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


def _constraint_on_answer(guided: Any) -> Any:
    """What upstream wrapped to start at the final channel. None for any other grammar, which is left as it is."""
    tag = json.loads(getattr(guided, "structural_tag", None) or "{}").get("format") or {}
    tags = tag.get("tags") or []
    is_upstreams = tag.get("triggers") == [f"<|start|>assistant{_ANSWER_HEADERS[0]}"] and len(tags) == 1
    return tags[0]["content"] if is_upstreams and tag.get("stop_after_first") and not tags[0].get("end") else None
