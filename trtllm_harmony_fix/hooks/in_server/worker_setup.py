"""Hook `worker-setup`: wraps each worker's `setup_engine` in the context manager `around_setup`."""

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
