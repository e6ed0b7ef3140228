"""The tools that a request declares, and its choice among them."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import StrictBool

from ..harmony import json_text
from ..harmony.tools import Tool, ToolSet
from .body import BodyPart, validated
from .errors import BadRequest

FREE_FORM_PARAMETER = "input"
# TensorRT-LLM reports the model's calls to these two types on Responses, though it neither shows nor runs them.
BUILT_IN = {
    "web_search_preview": [Tool(f"browser.{action}", built_in=True) for action in ("search", "open", "find")],
    "code_interpreter": [Tool("python", takes_text=True, built_in=True)],
}


class FunctionFields(BodyPart):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    strict: StrictBool = False
    format: dict[str, Any] | None = None  # of a free-form tool


class _OpenAITool(BodyPart):
    type: str = "function"
    function: dict[str, Any] | None = None
    custom: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None  # in a namespace


class _OpenAIToolChoice(_OpenAITool):
    name: str | None = None
    namespace: str | None = None
    mode: str = "auto"
    allowed_tools: dict[str, Any] | None = None


class Declared(NamedTuple):
    """A tool as the model knows it, and as the client does."""

    tool: Tool
    name: str
    namespace: str | None = None


@dataclass
class Declarations:
    functions: dict[str, Declared] = field(default_factory=dict)  # by the name that the model sees
    built_in: list[Tool] = field(default_factory=list)
    hosted: set[str] = field(default_factory=set)

    @property
    def tools(self) -> list[Tool]:
        return [declared.tool for declared in self.functions.values()]

    def add(self, function: FunctionFields, *, namespace: str | None = None, is_free_form: bool = False) -> None:
        name = flat_name(function.name, namespace)
        tool = Tool(name, function.parameters, function.strict, description=function.description)
        if is_free_form:
            tool = dataclasses.replace(tool, parameters=_free_form_schema(function), strict=False, takes_text=True)
        if name:
            self.functions[name] = Declared(tool, function.name, namespace)


def flat_name(name: str, namespace: str | None) -> str:
    """Harmony has one namespace for the client's tools."""
    return f"{namespace}__{name}" if namespace else name


def declarations(tools: Sequence[dict[str, Any]], *, is_chat: bool) -> Declarations:
    """Chat nests a tool's fields under its type, and Responses does not. Both forms are taken on both."""
    read = Declarations()
    for index, given in enumerate(tools):
        within = f"tools[{index}]"
        tool = validated(_OpenAITool, given, within)
        namespace = validated(FunctionFields, given, within).name if tool.type == "namespace" else None
        for member in (tool.tools or ()) if namespace else [given]:
            kind = validated(_OpenAITool, member, within).type if namespace else tool.type
            if kind in ("function", "custom"):
                is_nested = kind in member or (is_chat and "name" not in member)
                fields, path = (member.get(kind) or {}, f"{within}.{kind}") if is_nested else (member, within)
                read.add(validated(FunctionFields, fields, path), namespace=namespace, is_free_form=kind == "custom")
            elif kind in BUILT_IN and not is_chat:
                read.built_in += BUILT_IN[kind]
            else:
                read.hosted.add(kind)
    return read


def tool_set(tools: Sequence[Tool], choice: Any, *, parallel: bool) -> ToolSet:
    """`choice` is OpenAI's `tool_choice`."""
    if isinstance(choice, dict):
        chosen = validated(_OpenAIToolChoice, choice.get("allowed_tools") or choice, "tool_choice")
        if choice.get("type") == "allowed_tools":
            tools, choice = [tool for one in chosen.tools or () for tool in _named(tools, one)], chosen.mode
        elif chosen.type in ("none", "auto", "required"):
            choice = chosen.type
        elif len(named := _named(tools, choice)) == 1:
            return ToolSet(tools, named=named[0].name, parallel=parallel)
        else:
            tools, choice = named, "required"
    if choice not in (None, "none", "auto", "required"):
        raise BadRequest("tool_choice", 'must be "none", "auto", "required", or an object that names a tool.')
    if choice == "required" and not tools:
        raise BadRequest("tool_choice", "demands a call, but `tools` offers none that can be called here.")
    return ToolSet() if choice == "none" else ToolSet(tools, required=choice == "required", parallel=parallel)


def _named(tools: Iterable[Tool], given: dict[str, Any]) -> list[Tool]:
    choice = validated(_OpenAIToolChoice, given, "tool_choice")
    if not (wanted := [tool.name for tool in BUILT_IN.get(choice.type, [])]):
        name = validated(FunctionFields, choice.function or choice.custom or given, "tool_choice").name
        wanted = [flat_name(name, choice.namespace)]
    if not (named := [tool for tool in tools if tool.name in wanted]):
        raise BadRequest("tool_choice", f"names {wanted[0]!r}, which `tools` does not offer.")
    return named


def _free_form_schema(function: FunctionFields) -> dict[str, Any]:
    """The prompt can describe a free-form tool only as a function of one string."""
    text, given = {"type": "string"}, function.format or {}
    grammar = given.get("grammar", given)
    if isinstance(grammar, dict) and grammar.get("definition"):
        text["description"] = f"Text in this grammar: {json.dumps(grammar['definition'], ensure_ascii=False)}"
    return {"type": "object", "properties": {FREE_FORM_PARAMETER: text}, "required": [FREE_FORM_PARAMETER]}


def free_form_input(body: str) -> str:
    """The model may write the text itself, or call the function of one string."""
    wrapped = object_in(body)
    text = wrapped.get(FREE_FORM_PARAMETER)
    return text if isinstance(text, str) and len(wrapped) == 1 else body


def object_in(arguments: str) -> dict[str, Any]:
    """The arguments as an object, with its integers as text. Empty unless they are one whole JSON object."""
    return dict(json.loads(arguments, parse_int=str)) if json_text.arguments_in(arguments) == arguments else {}
