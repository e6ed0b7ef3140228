"""Reads a request to /v1/responses into the rules of a turn."""

from dataclasses import dataclass, field

from ..harmony.tools import Tool
from ..turn.rules import Rules
from . import options
from .errors import BadRequest
from .options import Fields, get

# Upstream accepts these two types, and reads the model's calls to them.
_BUILT_IN = {
    "web_search_preview": [Tool(f"browser.{action}", built_in=True) for action in ("search", "open", "find")],
    "code_interpreter": [Tool("python", takes_text=True, built_in=True)],
}


@dataclass
class Declared:
    """A tool that the client runs, as it declared it."""

    tool: Tool
    fields: Fields
    namespace: str | None


@dataclass
class ResponsesOptions:
    rules: Rules = field(default_factory=Rules)
    declared: dict[str, Declared] = field(default_factory=dict)  # by the name that the model sees
    unsupported_types: set[str] = field(default_factory=set)


def flat_name(name: str, namespace: str | None) -> str:
    """Harmony has one namespace for the client's tools."""
    return f"{namespace}__{name}" if namespace else name


def responses_options(fields: Fields) -> ResponsesOptions:
    read, built_in = ResponsesOptions(), []
    for index, tool in enumerate(options.objects(fields, "tools")):
        within = f"tools[{index}]"
        built_in += _BUILT_IN.get(get(tool, "type", str, within) or "", [])
        namespace = options.tool_name(tool, within) if tool.get("type") == "namespace" else None
        for member in options.objects(tool, "tools") if namespace else [tool]:
            _declare(read, member, namespace, within)
    tools, fields = _allowed([*(declared.tool for declared in read.declared.values()), *built_in], fields)
    read.rules = Rules(
        offer=options.offer(tools, fields),
        answer_format=options.answer_format(
            get(get(fields, "text", dict) or {}, "format", dict, "text"), "text.format"
        ),
        max_tokens=options.positive(fields, "max_output_tokens"),
        reasoning_budget=options.reasoning_budget(fields),
        streamed=bool(get(fields, "stream", bool)),
    )
    return read


def _declare(read: ResponsesOptions, given: Fields, namespace: str | None, within: str) -> None:
    kind = get(given, "type", str, within)
    if kind is None:
        raise BadRequest(f"{within}.type", "is missing.")
    if kind in ("function", "custom"):
        plain = options.function_tool(given, within)
        tool = Tool(flat_name(plain.name, namespace), plain.parameters, plain.strict, takes_text=kind == "custom")
        read.declared[tool.name] = Declared(tool, given, namespace)
    elif kind not in _BUILT_IN:
        read.unsupported_types.add(kind)


def _allowed(tools: list[Tool], fields: Fields) -> tuple[list[Tool], Fields]:
    """Put the object forms of `tool_choice` in the terms that chat uses."""
    choice = fields.get("tool_choice")
    if not isinstance(choice, dict):
        return tools, fields
    if choice.get("type") == "allowed_tools":
        allowed = [tool for one in options.objects(choice, "tools") for tool in _chosen(tools, one)]
        return allowed, {**fields, "tool_choice": get(choice, "mode", str, "tool_choice")}
    chosen = _chosen(tools, choice)
    if chosen[0].built_in and len(chosen) > 1:
        return chosen, {**fields, "tool_choice": "required"}
    return tools, {**fields, "tool_choice": {"name": chosen[0].name}}


def _chosen(tools: list[Tool], choice: Fields) -> list[Tool]:
    wanted = [tool.name for tool in _BUILT_IN.get(get(choice, "type", str, "tool_choice") or "", [])]
    if not wanted:
        named = get(choice, "function", dict, "tool_choice") or choice
        wanted = [flat_name(options.tool_name(named, "tool_choice"), get(choice, "namespace", str, "tool_choice"))]
    if not (chosen := [tool for tool in tools if tool.name in wanted]):
        raise BadRequest("tool_choice", f"names {wanted[0]!r}, which `tools` does not offer.")
    return chosen
