"""Runs something on each OpenAIServer, once it is built and before it serves."""

import functools
from collections.abc import Callable
from typing import Any

from ..patcher import Patcher, find

SERVER_MODULE = "tensorrt_llm.serve.openai_server"


def on_server(patcher: Patcher, action: Callable[[Any], None]) -> None:
    server_class = find(SERVER_MODULE, "OpenAIServer")
    original = server_class.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        action(self)

    patcher.replace(server_class, "__init__", __init__)
