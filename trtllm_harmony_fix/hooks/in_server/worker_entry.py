"""Hook `worker-entry`: tells each process that runs the engine which hooks to apply, and where to report."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ...trtllm.lookup import Upstream, locate
from ..patcher import Function, Patcher
from .portable_task import follow_orders, portable

CurrentOrders = Callable[[], Mapping[str, Any] | None]


class _FirstTask:
    """Replaces a worker's entry function with one that first follows the server's orders.

    The orders are pickled with the task, because a worker that the server did not spawn does not inherit its variables.
    """

    def __init__(self, original: Function, current_orders: CurrentOrders) -> None:
        self._original, self._current_orders = original, current_orders

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._task()(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._task(),)

    def _task(self) -> Function:
        orders = self._current_orders()
        return portable(self._original, follow_orders, orders) if orders else self._original


class _RpcWorker:
    """Replaces upstream's RpcWorker class in the RPC proxy's module, to wrap its `main_task`.

    The real class cannot be patched, because its `main_task` is pickled by name.
    """

    def __init__(self, original: Any, current_orders: CurrentOrders) -> None:
        self._original, self.main_task = original, _FirstTask(original.main_task, current_orders)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def install(patcher: Patcher, current_orders: CurrentOrders) -> None:
    proxy, name = locate("worker_main")
    patcher.replace(proxy, name, _FirstTask(getattr(proxy, name), current_orders))
    if Upstream().rpc_main_task:
        proxy, name = locate("rpc_worker")
        patcher.replace(proxy, name, _RpcWorker(getattr(proxy, name), current_orders))
