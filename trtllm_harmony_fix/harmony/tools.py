"""The tools that a turn may call, and the calls that it makes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_NAME = 512  # characters; a name is repeated in the prompt, or in every event of a stream
_ANNOTATIONS = frozenset({"type", "title", "description", "$schema", "$id", "$comment"})


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    strict: bool = False
    takes_text: bool = False  # a free-form tool: the body of a call is plain text, not a JSON object
    built_in: bool = False  # outside the `functions` namespace, as `python` is. Captures can hold such tools.
    description: str = ""

    @property
    def recipient(self) -> str:
        return self.name if self.built_in else f"functions.{self.name}"

    @property
    def has_parameters(self) -> bool:
        return any(value for key, value in self.parameters.items() if key not in _ANNOTATIONS)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str


class ToolSet:
    """The tools on offer, and what the request says about calling them."""

    def __init__(
        self,
        tools: Iterable[Tool] = (),
        *,
        any_function: bool = False,
        required: bool = False,
        named: str | None = None,
        parallel: bool = True,
    ) -> None:
        self.tools = {tool.name: tool for tool in tools if tool.name}
        self.any_function = any_function  # every name under `functions.` counts as offered
        self.required = required or named is not None
        self.named = named
        self.parallel = parallel
        self.longest_first = sorted(self.tools, key=len, reverse=True)

    def starts_another(self, name: str) -> bool:
        return any(other != name and other.startswith(name) for other in self.tools)

    def __bool__(self) -> bool:
        return self.any_function or bool(self.tools)

    def __getitem__(self, name: str) -> Tool:
        return self.tools.get(name) or Tool(name)
