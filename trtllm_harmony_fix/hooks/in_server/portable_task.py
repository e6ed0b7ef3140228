"""A task for the engine's ranks that carries this file's source, so it also runs where this package is not installed.

The task is pickled more than once: trtllm-llmapi-launch unpickles it on the first rank, and sends it on from there.
This file may import only the standard library at its top.
"""

import importlib
import socket
import sys
from collections.abc import Callable
from typing import Any

_RANK = "trtllm_harmony_fix.app.rank"


class PortableTask:
    """A picklable task that calls this file's function whose name is in `first`, and then calls `task`."""

    def __init__(self, source: str, task: Callable[..., Any], first: str, *arguments: Any) -> None:
        self._fields: tuple[Any, ...] = (source, task, first, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("exec(fields[0]) or PortableTask(*fields)", {"fields": self._fields})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _, task, first, *arguments = self._fields
        globals()[first](*arguments)
        return task(*args, **kwargs)


def portable(task: Callable[..., Any], first: Callable[..., None], *arguments: Any) -> PortableTask:
    with open(__file__, encoding="utf-8") as file:
        return PortableTask(file.read(), task, first.__name__, *arguments)


def follow_orders(orders: dict[str, Any]) -> None:
    upstream = importlib.import_module("tensorrt_llm._utils")
    rank = None
    try:
        rank = importlib.import_module(_RANK)
    except Exception as error:
        print(f"trtllm-harmony: {socket.gethostname()} starts without the worker's hooks: {error}", file=sys.stderr)
        unsent = {"rank": upstream.mpi_rank(), "host": socket.gethostname(), "missing": str(error)}
    # An allgather is safe here: every rank runs this, and upstream's task begins with a barrier on the same
    # communicator.
    gather = upstream.mpi_comm().allgather if orders["ranks"] > 1 else lambda own: [own]
    is_on_every_rank = all(gather(rank is not None))
    if rank:
        rank.await_orders()
        unsent = rank.follow(orders, is_on_every_rank)
    reports = gather(unsent)
    if rank and upstream.mpi_rank() == 0:
        rank.relay(orders, filter(None, reports))


def apply_download_hook() -> None:
    try:
        rank = importlib.import_module(_RANK)
    except Exception as error:
        print(f"trtllm-harmony: {socket.gethostname()} downloads the whole repository: {error}", file=sys.stderr)
    else:
        rank.apply_download_hook()
