"""The tools of a request to /v1/messages, and the blocks that find, add or remove one in mid-conversation."""

from collections.abc import Sequence
from typing import Any

from pydantic import StrictBool

from ..harmony.history import Entry, Role
from .body import BodyPart, validated
from .content import arguments_text
from .errors import BadRequest
from .limits import MAX_TOOLS, too_large
from .tools import Declarations, FunctionFields

CHANGE_TYPES = ("tool_addition", "tool_removal")


class AnthropicTool(BodyPart):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: StrictBool = False
    defer_loading: bool = False


class _ChangedTool(BodyPart):
    type: str
    name: str = ""
    definition: AnthropicTool | None = None


class _ChangeBlock(BodyPart):
    tool: _ChangedTool


class MessagesTools:
    def __init__(self, tools: Sequence[AnthropicTool]) -> None:
        self.declared = Declarations()
        # Every tool defined so far. Removed tools stay here, because a block can bring one back by name.
        self._defined: dict[str, FunctionFields] = {}
        self._deferred = {tool.name for tool in tools if tool.defer_loading}
        for index, tool in enumerate(tools):
            self._define(tool, f"tools[{index}]")

    def apply(self, block: dict[str, Any], within: str) -> list[Entry]:
        """Applies any change of tools in this block, and returns an entry for each tool that it makes available."""
        names: list[str] = []
        if block.get("type") in CHANGE_TYPES:
            names = self._change(block["type"], validated(_ChangeBlock, block, within).tool, f"{within}.tool")
        elif block.get("type") == "tool_result" and isinstance(content := block.get("content"), list):
            found = (part for part in content if isinstance(part, dict) and part.get("type") == "tool_reference")
            names = [name for part in found if (name := str(part.get("tool_name"))) in self._deferred]
        return [Entry(Role.NEW_TOOL, "", tool=name) for name in names]

    def _change(self, kind: str, tool: _ChangedTool, within: str) -> list[str]:
        if kind == "tool_addition" and tool.definition:
            return self._define(tool.definition, f"{within}.definition")
        if tool.type != "tool_reference" or tool.name not in self._defined:
            return []  # a hosted tool, which was never offered
        if kind == "tool_removal":
            self.declared.functions.pop(tool.name, None)
            return []
        is_back = bool(self.declared.add(self._defined[tool.name], within))
        return [tool.name] if is_back or tool.name in self._deferred else []

    def _define(self, tool: AnthropicTool, within: str) -> list[str]:
        if tool.type != "custom" and tool.input_schema is None:
            self.declared.hosted.add(tool.type)
            return []
        if not tool.name:
            raise BadRequest(f"{within}.name", "is missing.")
        examples = (f"Example: {arguments_text(example)}" for example in tool.input_examples or ())
        description, schema = "\n".join(filter(None, [tool.description, *examples])), tool.input_schema or {}
        function = FunctionFields(name=tool.name, description=description, parameters=schema, strict=tool.strict)
        self._defined[tool.name] = function
        if len(self._defined) > MAX_TOOLS:
            raise too_large(within, f"is one too many: a conversation may declare {MAX_TOOLS} tools.")
        return self.declared.add(function, within)
