"""The items of /v1/responses that change the tools, the effort or the answer's format in mid-conversation."""

from typing import Any

from ..harmony.history import Entry, Role
from .body import Array, BodyPart, validated
from .fields import Effort
from .tools import Declarations

UPDATE_TYPES = ("additional_tools", "tool_search_output", "configuration_update")


class _MoreTools(BodyPart):
    tools: Array[dict[str, Any]] | None = None


class _ToolChanges(BodyPart):
    add: Array[dict[str, Any]] | None = None
    remove: Array[dict[str, Any]] | None = None
    replace: Array[dict[str, Any]] | None = None


class _NewEffort(BodyPart):
    effort: Effort = None


class _NewFormat(BodyPart):
    format: dict[str, Any] | None = None


class _ConfigurationUpdate(BodyPart):
    tools: _ToolChanges = _ToolChanges()
    reasoning: _NewEffort = _NewEffort()
    text: _NewFormat = _NewFormat()


class Updates:
    """Tracks the effort and the format that update items have set so far. Changes of tools are made in `declared`."""

    def __init__(self, declared: Declarations) -> None:
        self._declared = declared
        self.effort: str | None = None
        self.format: dict[str, Any] | None = None

    def apply(self, item: dict[str, Any], within: str) -> list[Entry]:
        """Applies one update item, and returns an entry for each tool that it adds."""
        if item["type"] != "configuration_update":
            return self._add(validated(_MoreTools, item, within).tools, f"{within}.tools")
        update = validated(_ConfigurationUpdate, item, within)
        self.effort, self.format = update.reasoning.effort or self.effort, update.text.format or self.format
        if update.tools.replace is not None:
            self._declared.clear()
            return self._add(update.tools.replace, f"{within}.tools.replace")
        for index, reference in enumerate(update.tools.remove or ()):
            self._declared.remove(reference, f"{within}.tools.remove[{index}]")
        return self._add(update.tools.add, f"{within}.tools.add")

    def _add(self, tools: list[dict[str, Any]] | None, within: str) -> list[Entry]:
        return [Entry(Role.NEW_TOOL, "", tool=name) for name in self._declared.read(tools or (), within)]
