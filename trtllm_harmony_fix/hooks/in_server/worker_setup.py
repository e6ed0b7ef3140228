"""Hook `worker-setup`: a worker sets its engine up inside a context of ours."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ...trtllm.lookup import locate
from ..patcher import Function, Patcher


def install(patcher: Patcher, around_setup: Callable[[Any], AbstractContextManager[None]]) -> None:
    @patcher.wrap(*locate("setup_engine"))
    def setup_engine(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        with around_setup(self):
            return original(self, *args, **kwargs)
