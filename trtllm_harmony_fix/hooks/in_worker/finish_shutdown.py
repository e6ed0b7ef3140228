"""Hook `finish-shutdown`: once the engine's loop has been told to stop, it never waits for a new request.

Without this hook, if a request is active at shutdown, the loop finishes it and then waits on its empty queue for ever.
"""

from typing import Any

from ...trtllm.lookup import locate
from ..patcher import Function, Patcher


def install(patcher: Patcher) -> None:
    @patcher.wrap(*locate("fetch_requests"))
    def fetch_requests(original: Function, *args: Any, **kwargs: Any) -> Any:
        if changed := patcher.guarded(_busy_after_shutdown, *args, **kwargs):
            args, kwargs = changed
        return original(*args, **kwargs)


def _busy_after_shutdown(
    executor: Any, waiting_queue: Any, total_num_active_requests: int, *args: Any, **kwargs: Any
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """After a shutdown, the same arguments with a count of at least one active request. Before a shutdown, None.

    Upstream uses that count only to decide whether to wait for a new request.
    """
    if not executor.is_shutdown:
        return None
    return (executor, waiting_queue, max(total_num_active_requests, 1), *args), kwargs
