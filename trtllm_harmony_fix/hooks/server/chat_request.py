"""The smallest changes that make upstream accept, and rightly render, a chat request."""

from typing import Any

from ...wire import options
from .format_prompt import format_instructions
from .state import STATE

_OURS = ("tools", "tool_choice", "parallel_tool_calls", *options.BUDGET_FIELDS)


def for_upstream(request: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The body for upstream, and the fields that it no longer holds as the client sent them."""
    taken = {key: request[key] for key in _OURS if key in request}
    rules = options.chat_rules(taken | {"response_format": request.get("response_format")})
    rewritten = {key: value for key, value in request.items() if key not in taken}
    if tools := options.objects(request, "tools"):
        rewritten["tools"] = [tool | {"function": _function(tool["function"])} for tool in map(dict, tools)]
        rewritten["tool_choice"] = "auto" if rules.offer else "none"
    taken.setdefault("tool_choice", None)
    if STATE.settings.reasoning_effort and request.get("reasoning_effort") is None:
        rewritten["reasoning_effort"] = STATE.settings.reasoning_effort
    if rules.answer_format and isinstance(messages := rewritten.get("messages"), list):
        rewritten["messages"] = [*messages, {"role": "developer", "content": format_instructions(rules.answer_format)}]
    return rewritten, taken


def _function(function: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in function.items() if key != "strict"}
