"""Hook `worker-entry`: carries the server's orders into each process that runs the engine."""

import functools
from collections.abc import Callable
from typing import Any

from ..trtllm.lookup import locate
from .patcher import Function, Patcher
from .traveller import follow_orders, travelling

CurrentOrders = Callable[[], dict[str, Any] | None]


class _WorkerMain:
    """Stands for `worker_main`. It travels with the task, so it needs no environment: a sibling process shares none."""

    def __init__(self, original: Function, current_orders: CurrentOrders) -> None:
        self._original, self._current_orders = original, current_orders

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._task()(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._task(),)

    def _task(self) -> Function:
        orders = self._current_orders()
        return travelling(self._original, follow_orders, orders) if orders else self._original


def install(patcher: Patcher, current_orders: CurrentOrders) -> None:
    proxy, name = locate("worker_main")
    patcher.replace(proxy, name, _WorkerMain(getattr(proxy, name), current_orders))
