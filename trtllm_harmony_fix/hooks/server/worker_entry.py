"""Hook `worker-entry`: carries the server's plan into each process that runs the engine."""

import asyncio
import functools
import json
import os
from collections.abc import Callable
from typing import Any

from ..patcher import Patcher, find
from ..worker import entry
from ..worker.traveller import follow_plan, travelling
from .lifespan import OnStartup
from .on_server import on_server
from .state import STATE


class _WorkerMain:
    """Stands for `worker_main`. It travels with the task, so it needs no environment: a sibling process shares none."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._task()(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._task(),)

    def _task(self) -> Callable[..., Any]:
        plan = _current_plan()
        return travelling(self._original, follow_plan, plan) if plan else self._original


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
