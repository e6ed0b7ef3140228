"""Hook `finish-prefill`: a request that is cancelled between two chunks of its prompt is first read to the end.

The blocks of its whole prompt are offered for reuse from its first chunk on. Cancelled at once, it would leave some
that were never computed, and a retry would read them as its history.
"""

from typing import Any

from ..trtllm.lookup import Upstream, locate
from .patcher import Function, Patcher


def install(patcher: Patcher) -> None:
    if Upstream().stores_only_computed_blocks:
        return

    @patcher.wrap(*locate("try_cancel"))
    def try_cancel(original: Function, self: Any, request: Any) -> Any:
        is_half_read = request.state.name == "CONTEXT_INIT" and request.context_current_position > 0
        return False if is_half_read else original(self, request)  # upstream asks again after each step
