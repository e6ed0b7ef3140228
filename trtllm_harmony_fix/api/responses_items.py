"""The output items of /v1/responses, each in its finished form."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

from ..harmony import json_text
from ..harmony.tools import Call
from .responses_options import Declared

Item = dict[str, Any]
FREE_FORM_PARAMETER = "input"


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def text_part(text: str, *, is_reasoning: bool) -> Item:
    if is_reasoning:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def empty_text_item(*, is_reasoning: bool) -> Item:
    if is_reasoning:
        return {"id": new_id("rs"), "type": "reasoning", "summary": [], "content": [], "status": "in_progress"}
    return {"id": new_id("msg"), "type": "message", "role": "assistant", "content": [], "status": "in_progress"}


def call_item(call: Call, declared: Mapping[str, Declared]) -> Item:
    if call.name not in declared:
        return _web_search_item(call)
    tool = declared[call.name]
    item = {"call_id": new_id("call"), "name": tool.fields["name"], "status": "completed"}
    if tool.namespace:
        item["namespace"] = tool.namespace
    if tool.tool.takes_text:
        return {"id": new_id("ctc"), "type": "custom_tool_call", "input": _free_form(call.arguments), **item}
    return {"id": new_id("fc"), "type": "function_call", "arguments": call.arguments, **item}


def _object_in(arguments: str) -> dict[str, Any]:
    return dict(json.loads(arguments, parse_int=str)) if json_text.arguments_in(arguments) == arguments else {}


def _free_form(body: str) -> str:
    """The prompt can describe such a tool only as a function of one string, so the model may write either form."""
    wrapped = _object_in(body)
    text = wrapped.get(FREE_FORM_PARAMETER)
    return text if isinstance(text, str) and len(wrapped) == 1 else body


def _web_search_item(call: Call) -> Item:
    given = _object_in(call.arguments)
    query, url = (f"cursor:{given.get(key, '')}" for key in ("query", "url"))  # the prefix is upstream's
    actions = {
        "browser.search": {"type": "search", "query": query},
        "browser.open": {"type": "open_page", "url": url},
        "browser.find": {"type": "find_in_page", "url": url, "pattern": str(given.get("pattern", ""))},
    }
    return {"id": new_id("ws"), "type": "web_search_call", "action": actions[call.name], "status": "completed"}
