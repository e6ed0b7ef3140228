"""Hook `command`: passes the arguments of `trtllm-serve` through `revise` before the command runs."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from ...trtllm.lookup import locate
from ..patcher import Function, Patcher


def install(patcher: Patcher, revise: Callable[[Sequence[str]], list[str]]) -> None:
    @patcher.wrap(*locate("run_command"))
    def main(original: Function, args: Sequence[str] | None = None, *more: Any, **options: Any) -> Any:
        return original(revise(sys.argv[1:] if args is None else args), *more, **options)
