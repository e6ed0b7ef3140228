"""Reads a request's fields into the rules of a turn. A bad value is a BadRequest that names the field."""

from collections.abc import Mapping
from typing import Any, TypeVar

from ..harmony.tools import Offer, Tool
from ..turn import schemas
from ..turn.rules import JsonFormat, Rules
from .errors import BadRequest

Fields = Mapping[str, Any]
T = TypeVar("T")
BUDGET_FIELDS = ("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens")
_TYPE_NAMES = {bool: "true or false", int: "an integer", str: "a string", list: "an array", dict: "an object"}


def get(fields: Fields, key: str, kind: type[T], within: str = "") -> T | None:
    value = fields.get(key)
    if value is not None and type(value) is not kind:
        raise BadRequest(f"{within}.{key}" if within else key, f"must be {_TYPE_NAMES[kind]}.")
    return value


def chat_rules(fields: Fields) -> Rules:
    tools = [_chat_tool(tool, f"tools[{index}]") for index, tool in enumerate(objects(fields, "tools"))]
    return Rules(
        offer=offer(tools, fields),
        answer_format=answer_format(get(fields, "response_format", dict), "response_format"),
        stop=_stop_strings(fields),
        include_stop=bool(get(fields, "include_stop_str_in_output", bool)),
        max_tokens=positive(fields, "max_completion_tokens") or positive(fields, "max_tokens"),
        reasoning_budget=reasoning_budget(fields),
        streamed=bool(get(fields, "stream", bool)),
    )


async def check_schemas(rules: Rules, format_param: str) -> None:
    """Refuse a schema that the turn would have to enforce but could not."""
    if rules.answer_format and (defect := await schemas.defect(rules.answer_format.schema)):
        raise BadRequest(format_param, f"has an unusable schema. {defect}")
    for tool in rules.offer.tools.values():
        if tool.strict and (defect := await schemas.defect(tool.parameters)):
            raise BadRequest("tools", f"has an unusable schema in the `parameters` of {tool.name!r}. {defect}")


def objects(fields: Fields, key: str) -> list[Fields]:
    items = get(fields, key, list) or []
    if not all(isinstance(item, dict) for item in items):
        raise BadRequest(key, "must be an array of objects.")
    return items


def positive(fields: Fields, key: str) -> int | None:
    if (number := get(fields, key, int)) is not None and number < 1:
        raise BadRequest(key, "must be 1 or more.")
    return number


def function_tool(function: Fields, within: str) -> Tool:
    parameters = get(function, "parameters", dict, within) or {}
    return Tool(tool_name(function, within), parameters, strict=bool(get(function, "strict", bool, within)))


def tool_name(fields: Fields, within: str) -> str:
    if (name := get(fields, "name", str, within)) is None:
        raise BadRequest(f"{within}.name", "is missing.")
    return name


def offer(tools: list[Tool], fields: Fields) -> Offer:
    choice, parallel = fields.get("tool_choice"), get(fields, "parallel_tool_calls", bool) is not False
    if choice == "none":
        return Offer()
    if choice in (None, "auto"):
        return Offer(tools, parallel=parallel)
    if choice == "required":
        if not tools:
            raise BadRequest("tool_choice", 'is "required", but `tools` offers none.')
        return Offer(tools, required=True, parallel=parallel)
    if not isinstance(choice, dict):
        raise BadRequest("tool_choice", 'must be "none", "auto", "required", or an object that names a tool.')
    name = tool_name(get(choice, "function", dict, "tool_choice") or choice, "tool_choice")
    if not any(tool.name == name for tool in tools):
        raise BadRequest("tool_choice", f"names {name!r}, which `tools` does not offer.")
    return Offer(tools, named=name, parallel=parallel)


def answer_format(given: Fields | None, within: str) -> JsonFormat | None:
    kind = get(given, "type", str, within) if given else None
    if kind == "json_object":
        return JsonFormat({"type": "object"})
    if not given or kind not in ("json", "json_schema"):
        return None
    # OpenAI's chat API wraps the schema with its name, Responses does not, and TensorRT-LLM also takes it bare.
    wrapper = get(given, "json_schema", dict, within)
    if wrapper is not None and "schema" not in wrapper and "name" not in wrapper:
        return JsonFormat(wrapper)
    holder = given if wrapper is None else wrapper
    if (schema := get(holder, "schema", dict, within)) is None and wrapper is None:
        raise BadRequest(within, "gives no schema.")
    return JsonFormat(
        schema or {},
        strict=bool(get(holder, "strict", bool, within)),
        name=get(holder, "name", str, within) or "",
        description=get(holder, "description", str, within) or "",
    )


def reasoning_budget(fields: Fields) -> int | None:
    given = {key: budget for key in BUDGET_FIELDS if (budget := get(fields, key, int)) is not None}
    for key, budget in given.items():
        if budget < 0:
            raise BadRequest(key, "must be 0 or more. Leave it out for no limit.")
    if len(set(given.values())) > 1:
        first, *others = given
        raise BadRequest(first, f"disagrees with `{'` and `'.join(others)}`. Give one of them.")
    return next(iter(given.values()), None)


def _chat_tool(tool: Fields, within: str) -> Tool:
    return function_tool(get(tool, "function", dict, within) or {}, f"{within}.function")


def _stop_strings(fields: Fields) -> tuple[str, ...]:
    stop = fields.get("stop")
    strings = [] if stop is None else stop if isinstance(stop, list) else [stop]
    if not all(isinstance(string, str) for string in strings):
        raise BadRequest("stop", "must be a string or an array of strings.")
    return tuple(filter(None, strings))
