"""The smallest changes that make upstream accept, and rightly render, a request to /v1/responses."""

import functools
import logging
from typing import Any

from ...api import history, options
from ...api.responses_options import Declared, responses_options
from .prompt_parts import format_instructions, free_form_as_function, renderable_function
from .state import STATE

logger = logging.getLogger(__name__)
_OURS = ("input", "tools", "tool_choice", "parallel_tool_calls", *options.BUDGET_FIELDS)
_NO_EFFECT = ("client_metadata", "include", "prompt_cache_key", "prompt_cache_retention", "safety_identifier")
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def for_upstream(request: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The body for upstream, and the fields that it no longer holds as the client meant them."""
    read = responses_options(request)
    taken: dict[str, Any] = {key: request.get(key) for key in (*_OURS, "instructions", "reasoning", "text")}
    rewritten = {key: value for key, value in request.items() if key not in (*_OURS, *_NO_EFFECT, "stream_options")}
    # Validation would turn lists in the items into iterators, or drop their fields, so the hook puts them back.
    taken["input"], rewritten["input"] = history.responses_input(request), ""
    rewritten["tools"] = [_function(declared) for declared in read.declared.values() if read.rules.offer]
    for kind in read.unsupported_types:
        _warn_once_of(kind[:60])
    effort = options.get(options.get(request, "reasoning", dict) or {}, "effort", str, "reasoning")
    effort = _NEAREST_EFFORT.get(effort or "", effort) or STATE.settings.reasoning_effort
    rewritten["reasoning"] = {"effort": effort} if effort else None
    if answer_format := read.rules.answer_format:
        if request.get("previous_response_id"):  # upstream then keeps the first request's instructions
            taken["input"].append(
                {"type": "message", "role": "developer", "content": format_instructions(answer_format)}
            )
        else:
            instructions = [options.get(request, "instructions", str), format_instructions(answer_format)]
            rewritten["instructions"] = "\n\n".join(filter(None, instructions))
    return rewritten, taken


def _function(declared: Declared) -> dict[str, Any]:
    function = (
        free_form_as_function(declared.fields) if declared.tool.takes_text else renderable_function(declared.fields)
    )
    return function | {"type": "function", "name": declared.tool.name, "strict": False}


@functools.lru_cache(maxsize=64)
def _warn_once_of(tool_type: str) -> None:
    logger.warning("Tools of type %r cannot run here, so the model is not offered them.", tool_type)
