"""The tools that a request declares, and its choice among them."""

import dataclasses
import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from pydantic import Field, StrictBool

from ..harmony import json_text
from ..harmony.tools import MAX_NAME, Tool, ToolSet
from .body import Array, BodyPart, M, validated
from .content import arguments_text
from .errors import BadRequest, unsupported
from .limits import MAX_TOOLS, too_large

FREE_FORM_PARAMETER = "input"
TOOL_SEARCH = "tool_search"  # the type of the tool that finds more tools, and the name that the model sees for it


class FunctionFields(BodyPart):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    strict: StrictBool = False
    format: dict[str, Any] | None = None  # the format, such as a grammar, of a free-form tool's text


class _OpenAITool(BodyPart):
    type: str = "function"
    function: dict[str, Any] | None = None
    custom: dict[str, Any] | None = None
    tools: Array[dict[str, Any]] | None = None  # the members, if the type is `namespace`
    execution: str = "server"  # who runs a search for tools


class _Namespace(BodyPart):
    name: str = Field(max_length=256)  # limited, because each member's name repeats it
    description: str = ""


class _OpenAIToolChoice(_OpenAITool):
    name: str | None = None
    namespace: str | None = Field(None, max_length=256)
    mode: str = "auto"
    allowed_tools: dict[str, Any] | None = None


class Declared(NamedTuple):
    """A declared tool. `tool` is what the model sees, and the other fields are what the client calls it."""

    tool: Tool
    name: str
    namespace: str | None = None
    type: str = "function"  # or `custom`, or `tool_search`


class Declarations:
    def __init__(self, *, is_chat: bool = False) -> None:
        self.functions: dict[str, Declared] = {}  # by the name that the model sees
        self.hosted: set[str] = set()  # tool types that only another company's servers or models know
        self._is_chat = is_chat
        self._descriptions: dict[str, str] = {}  # each namespace's description
        self._members: dict[str | None, list[str]] = {}  # the names of each namespace's tools
        self._changes = 0

    @property
    def tools(self) -> list[Tool]:
        """The tools as the model is shown them.

        Harmony has no place for a namespace's description, so it is put above the description of the first member.
        """
        tools, unsaid = [], dict(self._descriptions)
        for tool, _, namespace, _ in self.functions.values():
            if about := unsaid.pop(namespace or "", ""):
                text = f"About the tools named {flat_name('*', namespace)}: {about}\n\n{tool.description}"
                tool = dataclasses.replace(tool, description=text.rstrip("\n"))
            tools.append(tool)
        return tools

    def read(self, tools: Sequence[dict[str, Any]], within: str = "tools") -> list[str]:
        """Adds tools in OpenAI's form, and returns the names that are new."""
        new = []
        for index, given in enumerate(tools):
            path = f"{within}[{index}]"
            tool = self._counted(_OpenAITool, given, path)
            if tool.type != "namespace":
                new += self._read_one(tool, given, path, None)
                continue
            namespace = validated(_Namespace, given, path)
            if namespace.name and namespace.description:
                self._descriptions.setdefault(namespace.name, namespace.description)
            for number, member in enumerate(tool.tools or ()):
                its_path = f"{path}.tools[{number}]"
                new += self._read_one(self._counted(_OpenAITool, member, its_path), member, its_path, namespace.name)
        return new

    def _counted(self, model: type[M], given: dict[str, Any], path: str) -> M:
        self._changes += 1
        if self._changes > MAX_TOOLS:
            raise too_large(path, f"is one too many: a conversation may declare or remove {MAX_TOOLS} tools.")
        return validated(model, given, path)

    def _read_one(self, tool: _OpenAITool, given: dict[str, Any], path: str, namespace: str | None) -> list[str]:
        """Adds one tool. Chat nests a tool's fields under its type and Responses does not, but both accept either."""
        if tool.type == TOOL_SEARCH and tool.execution == "client":
            given = given | {"name": TOOL_SEARCH}
        elif tool.type not in ("function", "custom"):
            self.hosted.add(tool.type)
            return []
        elif tool.type in given or (self._is_chat and "name" not in given):
            given, path = given.get(tool.type) or {}, f"{path}.{tool.type}"
        return self.add(validated(FunctionFields, given, path), path, namespace, tool.type)

    def add(
        self, function: FunctionFields, path: str, namespace: str | None = None, kind: str = "function"
    ) -> list[str]:
        """Adds or replaces a tool. Returns a list with the name that the model sees if it is new, or an empty list."""
        if not (name := flat_name(function.name, namespace)):
            return []
        if len(name) > MAX_NAME or name.splitlines() != [name]:
            raise BadRequest(f"{path}.name", f"must be one line of up to {MAX_NAME} characters, with its namespace.")
        if (other := self.functions.get(name)) and other.name != function.name:
            problem = f"would be shown to the model as {name!r}, and so would another tool's. Rename one of them."
            raise BadRequest(f"{path}.name", problem)
        tool = Tool(name, function.parameters, function.strict, description=function.description)
        if kind == "custom":
            tool = dataclasses.replace(tool, parameters=_free_form_schema(function), strict=False, takes_text=True)
        new = [] if name in self.functions else [name]
        self.functions[name] = Declared(tool, function.name, namespace, kind)
        self._members.setdefault(namespace, []).extend(new)
        return new

    def remove(self, reference: dict[str, Any], within: str) -> None:
        named = self._counted(_OpenAIToolChoice, reference, within)
        is_namespace = named.type == "namespace"
        for name in self._members.pop(named.name or "", ()) if is_namespace else [_name_in(reference, within)]:
            self.functions.pop(name, None)

    def clear(self) -> None:
        self.functions, self.hosted, self._descriptions, self._members = {}, set(), {}, {}


def flat_name(name: str, namespace: str | None) -> str:
    """The name that the model sees. It includes the client's namespace, because Harmony has only one for all tools."""
    return f"{namespace}__{name}" if namespace else name


def tool_set(declared: Declarations, choice: Any, *, parallel: bool) -> ToolSet:
    """The tools that the model may call in this turn. `choice` is OpenAI's `tool_choice`."""
    tools = {tool.name: tool for tool in declared.tools}
    if isinstance(choice, dict):
        chosen = validated(_OpenAIToolChoice, choice.get("allowed_tools") or choice, "tool_choice")
        if choice.get("type") == "allowed_tools":
            return _allowed(tools, chosen.tools or (), chosen.mode, parallel=parallel)
        if chosen.type not in ("none", "auto", "required"):
            if not (name := _name_in(choice, "tool_choice")) or (declared.hosted and not tools):
                raise _cannot_run(declared.hosted or [chosen.type], "tool_choice")
            return ToolSet(tools.values(), named=_offered(tools, name).name, parallel=parallel)
        choice = chosen.type
    return _chosen(list(tools.values()), declared.hosted, choice, parallel=parallel)


def _allowed(tools: dict[str, Tool], allowed: Sequence[dict[str, Any]], mode: str, *, parallel: bool) -> ToolSet:
    if len(allowed) > MAX_TOOLS:
        raise too_large("tool_choice", f"names more than {MAX_TOOLS} tools.")
    names = [_name_in(reference, "tool_choice") for reference in allowed]
    hosted = {reference["type"] for reference, name in zip(allowed, names, strict=True) if not name}
    return _chosen([_offered(tools, name) for name in names if name], hosted, mode, parallel=parallel)


def _chosen(tools: list[Tool], hosted: Collection[str], choice: Any, *, parallel: bool) -> ToolSet:
    if choice not in (None, "none", "auto", "required"):
        raise BadRequest("tool_choice", 'must be "none", "auto", "required", or an object that names a tool.')
    if choice == "none":
        return ToolSet()
    # Only hosted tools are offered. The client would mistake the model's own answer for such a tool's result.
    if hosted and not tools:
        raise _cannot_run(hosted, "tools")
    if choice == "required" and not tools:
        raise BadRequest("tool_choice", "demands a call, but `tools` offers none that can be called here.")
    return ToolSet(tools, required=choice == "required", parallel=parallel)


def _cannot_run(hosted: Collection[str], field: str) -> BadRequest:
    problem = (
        f"asks only for {min(hosted)[:60]!r}, which this server cannot run. "
        "Leave it out to get the model's own answer, or offer a function that your client runs."
    )
    return unsupported(field, problem)


def _name_in(reference: dict[str, Any], within: str) -> str:
    """The name that the model sees for the tool that `reference` names. Empty for a hosted tool."""
    named = validated(_OpenAIToolChoice, reference, within)
    if named.type not in ("function", "custom", "tool"):
        return TOOL_SEARCH if named.type == TOOL_SEARCH else ""
    name = validated(FunctionFields, named.function or named.custom or reference, within).name
    if not name:
        raise BadRequest(within, "names no tool.")
    return flat_name(name, named.namespace)


def _offered(tools: dict[str, Tool], name: str) -> Tool:
    if name not in tools:
        raise BadRequest("tool_choice", f"names {name!r}, which is not among the tools that can be called here.")
    return tools[name]


def _free_form_schema(function: FunctionFields) -> dict[str, Any]:
    """The parameters of a free-form tool. The prompt can describe such a tool only as a function of one string."""
    text, given = {"type": "string"}, function.format or {}
    grammar = given.get("grammar", given)
    if isinstance(grammar, dict) and grammar.get("definition"):
        text["description"] = (
            f"Text in this {grammar.get('syntax') or 'lark'} grammar:\n{grammar['definition']}".rstrip("\n")
        )
    return {"type": "object", "properties": {FREE_FORM_PARAMETER: text}, "required": [FREE_FORM_PARAMETER]}


def free_form_input(body: str) -> str:
    """The text of a call to a free-form tool. The model may write it bare, or wrapped as `{"input": ...}`."""
    # Integers are read as floats, because `int` raises on a very long one.
    wrapped = json.loads(body, parse_int=float) if is_json_object(body) else {}
    text = wrapped.get(FREE_FORM_PARAMETER)
    return text if isinstance(text, str) and len(wrapped) == 1 else body


def free_form_arguments(body: str) -> str:
    """The text of a call to a free-form tool, as the JSON arguments `{"input": ...}`."""
    return arguments_text({FREE_FORM_PARAMETER: free_form_input(body)})


def is_json_object(text: str) -> bool:
    return json_text.arguments_in(text) == text


def parsed_arguments(text: str) -> Any:
    """A call's arguments as a JSON value. Free text and bad JSON are returned as the string that was written."""
    try:
        json.dumps(arguments := json.loads(text), allow_nan=False)
    except (ValueError, RecursionError):
        return text
    return arguments
