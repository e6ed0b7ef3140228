"""Hook `option-errors`: calls `on_refusal` if `trtllm-serve` raises an error before it has accepted its options."""

from collections.abc import Callable
from typing import Any

from ...trtllm.lookup import find
from ...trtllm.options import raised_after_validation
from ..patcher import Function, Patcher


def install(patcher: Patcher, on_refusal: Callable[[Exception], None]) -> None:
    @patcher.wrap(find("serve_command"), "callback")
    def serve(original: Function, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            if not raised_after_validation(error):
                on_refusal(error)
            raise
