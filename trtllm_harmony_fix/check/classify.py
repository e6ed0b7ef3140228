"""Classifies a reply as clean, as unsupported, or as one kind of fault."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..api.fields import BUDGET_FIELDS
from ..harmony import json_text
from ..harmony.tokens import MARKERS
from ..serving.other_models import CALL_MARKUP
from ..turn.repetition import LoopLimits, RepetitionWatch
from .battery import Body
from .replies import FoldedReply, field_at

CLEAN, UNSUPPORTED = "clean", "unsupported"
FAULTS = {
    "prose": "prose where a call was due",
    "lost_call": "lost call",
    "garbled": "garbled",
    "broken_stream": "broken stream protocol",
    "junk_json": "junk round JSON",
    "over_budget": "over budget",
    "loop": "loop or runaway",
    "empty": "empty",
    "error": "error",
}
_LOOP_LIMITS = LoopLimits(prose=1500, data=7000)  # the scenarios ask for nothing that repeats
_REFUSALS = (400, 404, 405, 422, 501)
# TensorRT-LLM also answers 400 when it fails on the model's own output.
_FAILED_ON_OUTPUT = re.compile(r"unexpected (token|EOS)|message header|Unknown (channel|recipient|role)", re.IGNORECASE)
_SPARE_BRACES = re.compile(r"(?s)\s*(\{.*\}\s*\{\}|\{\}\s*\{.*\})\s*")  # `{}` before or after the arguments
_MARKUP = re.compile("|".join([*map(re.escape, MARKERS.values()), CALL_MARKUP.pattern]))


def classify(request: Body, reply: FoldedReply, *, call_due: bool, may_be_cut: bool) -> tuple[str, str]:
    """Returns the reply's class, and the evidence for it."""
    if reply.error:
        is_refusal = reply.status in _REFUSALS and not _FAILED_ON_OUTPUT.search(reply.error)
        return UNSUPPORTED if is_refusal else "error", reply.error
    is_cut = reply.finish == "length"
    if "!" * 32 in reply.reasoning + reply.content or _repeats(reply.reasoning):
        return "loop", "the model repeats itself"
    if is_cut and not may_be_cut:
        return "loop", "it ran to the token limit"
    if reply.breaches:
        return "broken_stream", reply.breaches[0]
    for call in reply.calls:
        if _SPARE_BRACES.fullmatch(str(call.get("arguments"))):
            return "broken_stream", f"arguments {call['arguments']}"
    if not is_cut and (garble := _why_garbled(request, reply)):
        return "garbled", garble
    if not (reply.calls or is_cut) and (shortfall := _without_a_call(request, reply, call_due)):
        return shortfall
    budget = next((request[key] for key in BUDGET_FIELDS if isinstance(request.get(key), int)), None)
    # If the server gives no token count, the word count is a lower bound. A budget of -1 is no limit.
    if budget is not None and 0 <= budget < (spent := reply.reasoning_tokens or len(reply.reasoning.split())):
        return "over_budget", f"at least {spent} tokens of reasoning, against {budget}"
    return CLEAN, ""


def _repeats(text: str) -> bool:
    watch = RepetitionWatch(_LOOP_LIMITS)
    watch.pieces.append(text)
    return bool(watch.repeated_characters())


def _without_a_call(request: Body, reply: FoldedReply, call_due: bool) -> tuple[str, str] | None:
    may_call = bool(request.get("tools")) and request.get("tool_choice") != "none"
    if reply.finish == "tool_calls" or (may_call and not reply.content.strip()):
        return "lost_call", f"no call arrived, and the finish reason is {reply.finish}"
    if not reply.content.strip():
        return "empty", "no content"
    if call_due:
        return "prose", reply.content
    asked = request.get("response_format") or field_at(request, "text", "format")
    if str(field_at(asked, "type")).startswith("json") and not json_text.is_json(reply.content):
        return "junk_json", reply.content
    return None


def _why_garbled(request: Body, reply: FoldedReply) -> str | None:
    if (markup := _MARKUP.search(reply.content)) and markup[0] not in json.dumps(request, ensure_ascii=False):
        return f"markup in content: {reply.content}"
    offered = _offered(request.get("tools")) if request.get("tool_choice") != "none" else {}
    for call in reply.calls:
        name, arguments = call["name"], call.get("arguments")
        if not isinstance(name, str) or name not in offered:
            return f"unknown tool {name}"
        if "input" in call:  # a free-form tool takes any text
            continue
        if not isinstance(arguments, str) or json_text.arguments_in(arguments) != arguments:
            return f"arguments are not one JSON object: {arguments}"
        for key, value in json.loads(arguments, parse_int=float).items():
            if isinstance(value, str) and _is_over_quoted(
                value, field_at(offered[name], "parameters", "properties", key, "type")
            ):
                return f"over-quoted arguments: {arguments}"
    return None


def _is_over_quoted(value: str, declared_type: Any) -> bool:
    openings = '"{[' if declared_type in ("object", "array") else '"'
    return json_text.is_json(value) and value.lstrip()[0] in openings


def _offered(tools: Any) -> dict[str, Mapping[str, Any]]:
    offered: dict[str, Mapping[str, Any]] = {}
    for tool in tools if isinstance(tools, list) else ():
        if isinstance(function := field_at(tool, "function") or field_at(tool, "custom") or tool, dict):
            offered |= {str(function.get("name", function.get("type"))): function} | _offered(function.get("tools"))
    return offered
