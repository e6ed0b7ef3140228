"""Hook `llm`: the weights load inside a context of ours, which may change the engine's settings first."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ..trtllm.lookup import locate
from .patcher import Function, Patcher


def install(patcher: Patcher, around_loading: Callable[[dict[str, Any]], AbstractContextManager[None]]) -> None:
    @patcher.wrap(*locate("build_llm"))
    def __init__(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        _, *positional = inspect.signature(original).parameters
        engine_settings = dict(zip(positional, args, strict=False)) | kwargs
        with around_loading(engine_settings):
            original(self, **engine_settings)
