"""Hook `finish-prefill`: a request that is cancelled between two chunks of its prompt first finishes its prefill.

The cache blocks of the whole prompt are offered for reuse from the first chunk on. If the request were cancelled at
once, some of them would never be computed, and a retry would reuse them all the same.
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
    """Whether the request is part-way through its prefill. After a shutdown that does not matter: no retry can come."""
    return request.state.name == "CONTEXT_INIT" and request.context_current_position > 0 and not executor.is_shutdown
