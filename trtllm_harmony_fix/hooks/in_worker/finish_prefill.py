"""Hook `finish-prefill`: a request that is cancelled between two chunks of its prompt is first read to the end.

The blocks of its whole prompt are offered for reuse from its first chunk on. Cancelled at once, it would leave some
that were never computed, and a retry would read them as its history.
"""

from typing import Any

from ...trtllm.lookup import Upstream, locate
from ..patcher import Function, Patcher


def install(patcher: Patcher) -> None:
    if Upstream().stores_only_computed_blocks:
        return

    @patcher.wrap(*locate("try_cancel"))
    def try_cancel(original: Function, *args: Any, **kwargs: Any) -> Any:
        if patcher.guarded(_must_finish_prefill, *args, **kwargs):
            return False  # upstream asks again after each step
        return original(*args, **kwargs)


def _must_finish_prefill(executor: Any, request: Any, *_: Any, **__: Any) -> bool:
    """After a shutdown no retry can come."""
    return request.state.name == "CONTEXT_INIT" and request.context_current_position > 0 and not executor.is_shutdown
