"""Code shared by `stream-adapter` and `output-adapter`, the two hooks on upstream's Harmony adapter."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

from ...harmony.faults import Fault
from ...harmony.tools import Tool, ToolSet

logger = logging.getLogger(__name__)


class UnreadableOutput(Exception):
    """The model's output could not be read.

    It is neither a ValueError nor a RuntimeError (HarmonyError), because upstream's callers swallow those.
    """

    def __init__(self, fault: Fault) -> None:
        super().__init__(f"{fault.code}: {fault.meaning}")
        self.code = fault.code


def tools_of(available_tools: Sequence[Any] | None, tool_choice: Any) -> ToolSet:
    """Converts the adapter's tools to a ToolSet. As in upstream, None means that any function may be called."""
    if tool_choice == "none":
        return ToolSet()
    described = [tool if isinstance(tool, dict) else tool.model_dump() for tool in available_tools or ()]
    functions = [tool.get("function") or tool for tool in described]
    tools = [Tool(function.get("name") or "", function.get("parameters") or {}) for function in functions]
    return ToolSet(tools, any_function=available_tools is None)


def fail(fault: Fault) -> None:
    """Raises UnreadableOutput for the fault.

    In a postprocess worker the fault is only logged, because an exception would end the worker and all its requests.
    """
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").endswith(".postproc_worker"):
        frame = frame.f_back
    if frame is None:
        raise UnreadableOutput(fault)
    logger.error("A postprocess worker could not read a turn, and cannot tell the client: %s", fault.code)
