"""The smallest changes that make upstream accept, and rightly render, a chat request."""

from typing import Any

from ...api import history, options
from .prompt_parts import format_instructions, renderable_function
from .state import STATE

_OURS = ("messages", "tools", "tool_choice", "parallel_tool_calls", *options.BUDGET_FIELDS)
_NO_EFFECT = ("metadata", "prompt_cache_key", "prompt_cache_retention", "safety_identifier", "service_tier", "store")


def for_upstream(request: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The body for upstream, and the fields that it no longer holds as the client meant them."""
    taken = {key: request.get(key) for key in _OURS}
    rules = options.chat_rules(taken | {"response_format": request.get("response_format")})
    rewritten = {key: value for key, value in request.items() if key not in (*_OURS, *_NO_EFFECT)}
    if request.get("messages") is not None:
        messages = history.chat_messages(request)
        if rules.answer_format:
            messages.append({"role": "developer", "content": format_instructions(rules.answer_format)})
        # Validation would turn lists in them into iterators, which upstream reads twice, so the hook puts them back.
        taken["messages"], rewritten["messages"] = messages, [{"role": "user", "content": ""}] if messages else []
    if tools := options.objects(request, "tools"):
        rewritten["tools"] = [{"type": "function", "function": renderable_function(tool["function"])} for tool in tools]
        rewritten["tool_choice"] = "auto" if rules.offer else "none"
    if STATE.settings.reasoning_effort and request.get("reasoning_effort") is None:
        rewritten["reasoning_effort"] = STATE.settings.reasoning_effort
    return rewritten, taken
