"""What the two hooks on upstream's adapter share."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

from ...harmony.faults import Fault
from ...harmony.tools import Tool, ToolSet

logger = logging.getLogger(__name__)


class UnreadableOutput(Exception):
    """Neither a ValueError nor a RuntimeError (HarmonyError), which upstream's callers swallow."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(f"{fault.code}: {fault.meaning}")
        self.code = fault.code


def tools_of(available_tools: Sequence[Any] | None, tool_choice: Any) -> ToolSet:
    """As in upstream, no list of tools means that any function may be called."""
    if tool_choice == "none":
        return ToolSet()
    described = [tool if isinstance(tool, dict) else tool.model_dump() for tool in available_tools or ()]
    functions = [tool.get("function") or tool for tool in described]
    tools = [Tool(function.get("name") or "", function.get("parameters") or {}) for function in functions]
    return ToolSet(tools, any_function=available_tools is None)


def fail(fault: Fault) -> None:
    """Raise, except in a postprocess worker: there an exception would end the worker, and every request with it."""
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").endswith(".postproc_worker"):
        frame = frame.f_back
    if frame is None:
        raise UnreadableOutput(fault)
    logger.error("A postprocess worker could not read a turn, and cannot tell the client: %s", fault.code)
