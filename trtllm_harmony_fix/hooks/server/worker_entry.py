"""Hook `worker-entry`: carries the server's plan into each process that runs the engine."""

import asyncio
import json
import os
from collections.abc import Callable
from typing import Any

from ..patcher import Patcher, find
from ..worker import entry
from .lifespan import OnStartup
from .on_server import on_server
from .state import STATE

# Runs where the task is unpickled. Pickling our function by name would fail the start on a node that lacks it.
_WRAP_IF_INSTALLED = """
import functools, sys
try:
    from ..worker.entry import run
except Exception as error:
    print(f"trtllm-harmony: this rank starts without the worker's hooks: {error}", file=sys.stderr)
else:
    task = functools.partial(run, task, plan)
"""


class _WorkerMain:
    """Stands for `worker_main`. It travels with the task, so it needs no environment: a sibling process shares none."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if plan := _current_plan():
            entry.prepare(plan)
        return self._original(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        plan = _current_plan()
        names = {"code": _WRAP_IF_INSTALLED if plan else "", "task": self._original, "plan": plan}
        return eval, ("exec(code) or task", names)


def install(patcher: Patcher) -> None:
    original = find("tensorrt_llm.executor.proxy", "worker_main")
    patcher.replace(find("tensorrt_llm.executor", "proxy"), "worker_main", _WorkerMain(original))
    worker_class = find("tensorrt_llm.executor.base_worker", "BaseWorker")
    patcher.replace(worker_class, "setup_engine", entry.prepare_before_engine(worker_class))
    on_server(patcher, lambda server: server.app.add_middleware(OnStartup, action=_warn_of_silent_ranks))


async def _warn_of_silent_ranks() -> None:
    await asyncio.to_thread(STATE.workers.warn_of_silent_ranks)


def publish(plan: dict[str, Any] | None) -> None:
    os.environ[entry.PLAN_VARIABLE] = json.dumps(plan) if plan else ""


def _current_plan() -> Any:
    return json.loads(os.environ.get(entry.PLAN_VARIABLE) or "null")
