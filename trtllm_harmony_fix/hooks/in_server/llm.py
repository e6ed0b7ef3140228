"""Hook `llm`: wraps the LLM's constructor in `around_loading`, which may change its arguments before weights load."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ...trtllm.lookup import locate
from ..patcher import Function, Patcher


def install(patcher: Patcher, around_loading: Callable[[dict[str, Any]], AbstractContextManager[None]]) -> None:
    @patcher.wrap(*locate("build_llm"))
    def __init__(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        by_position = dict(zip(inspect.getfullargspec(inspect.unwrap(original)).args[1:], args, strict=False))
        with around_loading(engine_settings := by_position | kwargs):
            original(self, *args, **{name: value for name, value in engine_settings.items() if name not in by_position})
