"""What TRTLLM_HARMONY=1 runs in every Python process: it waits for TensorRT-LLM's import, and does nothing else."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing `typing` would cost every process several milliseconds
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from .process import Process


class AfterImport:
    """An import finder that calls back once a module has loaded. It leaves the actual search to the other finders."""

    def __init__(self) -> None:
        self.callbacks: dict[str, Callable[[], object]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.callbacks or name in self._searching:
            return None
        self._searching.add(name)  # another finder of this kind may ask us in turn
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            spec.loader = _NotifyingLoader(spec.loader, self.callbacks[name])  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    def __init__(self, loader: Any, callback: Callable[[], object]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._callback()


_SERVER_MODULE = "tensorrt_llm.serve.openai_server"
_COMMAND_MODULE = "tensorrt_llm.commands.serve"
_WORKER_MODULE = "tensorrt_llm.executor.base_worker"
_finder = AfterImport()


def after_import(name: str, callback: Callable[[], object]) -> None:
    if name in sys.modules:
        callback()
        return
    _finder.callbacks[name] = callback
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def arm() -> None:
    # The command's module is the backstop: if a release has moved the server's module, the start fails loudly there.
    after_import(_SERVER_MODULE, _start)
    after_import(_COMMAND_MODULE, _start_with_the_command)
    after_import(_WORKER_MODULE, _await_orders)


def cancel_automatic_start() -> None:
    """Stops TensorRT-LLM's import from triggering the start-up. The launcher runs the start-up itself."""
    for name in (_SERVER_MODULE, _COMMAND_MODULE):
        _finder.callbacks.pop(name, None)


def _start(arguments: Sequence[str] | None = None) -> Process:
    from ..launch.settings import SettingError
    from .process import CannotProtect
    from .start import start

    try:
        return start(arguments)
    except (CannotProtect, SettingError) as error:
        sys.exit(f"trtllm-harmony: {error}")


def _start_with_the_command() -> None:
    """Starts with no arguments, since a program may import trtllm-serve's command and never run it.

    If the command does run, the start-up is repeated with its arguments.
    """
    from .start import arguments_for_upstream, watch_the_command

    watch_the_command(_start(), lambda arguments: arguments_for_upstream(_start(arguments)))


def _await_orders() -> None:
    from . import rank

    rank.await_orders()
