"""What TRTLLM_HARMONY=1 runs in every Python process: it waits for TensorRT-LLM's import, and does nothing else."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing `typing` would cost every process several milliseconds
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class AfterImport:
    """A finder that lets the others find a module, and calls back once it has loaded."""

    def __init__(self) -> None:
        self.callbacks: dict[str, Callable[[], None]] = {}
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
    def __init__(self, loader: Any, callback: Callable[[], None]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._callback()


_COMMAND_MODULE = "tensorrt_llm.commands.serve"
_WORKER_MODULE = "tensorrt_llm.executor.base_worker"
_finder = AfterImport()


def after_import(name: str, callback: Callable[[], None]) -> None:
    if name in sys.modules:
        return callback()
    _finder.callbacks[name] = callback
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return None


def arm() -> None:
    # The command's module is the backstop: if the server's has moved, applying fails there, loudly.
    after_import("tensorrt_llm.serve.openai_server", _protect_server)
    after_import(_COMMAND_MODULE, _protect_command)
    after_import(_WORKER_MODULE, _await_plan)


def _protect_command() -> None:
    _protect_server()
    from .server.launch import check_before_stock_command

    if hasattr(command := getattr(sys.modules[_COMMAND_MODULE], "main", None), "main"):
        check_before_stock_command(command)


def _await_plan() -> None:
    from .worker import entry

    if hasattr(worker_class := getattr(sys.modules[_WORKER_MODULE], "BaseWorker", None), "setup_engine"):
        setattr(worker_class, "setup_engine", entry.prepare_before_engine(worker_class))  # noqa: B010


def _protect_server() -> None:
    from ..launch.settings import SettingError
    from .server.protection import CannotProtect, protect

    try:
        protect()
    except (CannotProtect, SettingError) as error:
        sys.exit(f"trtllm-harmony: {error}")
