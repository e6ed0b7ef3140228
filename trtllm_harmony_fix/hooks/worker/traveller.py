"""A task for the engine's ranks that takes this file's source along, so that it also runs where we are not installed.

It is pickled more than once: trtllm-llmapi-launch unpickles a task on its first rank, and sends it on from there.
So this file may import only the standard library at its top.
"""

import importlib
import socket
import sys
from collections.abc import Callable
from typing import Any

_HERE = "trtllm_harmony_fix.hooks.worker"


class Traveller:
    """Calls the function of this file named `first`, and then `task`."""

    def __init__(self, source: str, task: Callable[..., Any], first: str, *arguments: Any) -> None:
        self._fields: tuple[Any, ...] = (source, task, first, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("exec(fields[0]) or Traveller(*fields)", {"fields": self._fields})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _, task, first, *arguments = self._fields
        globals()[first](*arguments)
        return task(*args, **kwargs)


def travelling(task: Callable[..., Any], first: Callable[..., None], *arguments: Any) -> Traveller:
    with open(__file__, encoding="utf-8") as file:
        return Traveller(file.read(), task, first.__name__, *arguments)


def follow_plan(plan: dict[str, Any]) -> None:
    upstream = importlib.import_module("tensorrt_llm._utils")
    entry = None
    try:
        entry = importlib.import_module(f"{_HERE}.entry")
    except Exception as error:
        print(f"trtllm-harmony: {socket.gethostname()} starts without the worker's hooks: {error}", file=sys.stderr)
        unsent = {"rank": upstream.mpi_rank(), "host": socket.gethostname(), "missing": str(error)}
    else:
        unsent = entry.prepare(plan)
    if plan["ranks"] > 1:
        # Every rank gets here, and the task itself begins with a barrier on the same communicator.
        reports = upstream.mpi_comm().allgather(unsent)
        if entry and upstream.mpi_rank() == 0:
            entry.relay(plan, filter(None, reports))


def download_less() -> None:
    try:
        download = importlib.import_module(f"{_HERE}.download")
    except Exception as error:
        print(f"trtllm-harmony: {socket.gethostname()} downloads the whole repository: {error}", file=sys.stderr)
    else:
        download.replace_upstreams()
