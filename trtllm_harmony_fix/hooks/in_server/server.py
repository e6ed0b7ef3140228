"""Hook `server`: calls `once_built` for each OpenAIServer, after it is built and before it serves."""

from collections.abc import Callable
from typing import Any

from ...trtllm.lookup import Upstream, find
from ..patcher import Function, Patcher


def install(patcher: Patcher, once_built: Callable[[Upstream], None]) -> None:
    @patcher.wrap(find("server_class"), "__init__")
    def __init__(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        once_built(Upstream(self))
