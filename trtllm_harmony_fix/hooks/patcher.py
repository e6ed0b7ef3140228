"""Finds upstream's attributes by shape, replaces them, and puts them back."""

import functools
import importlib
import inspect
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from ..base import shapes
from ..base.catalogue import Hook

logger = logging.getLogger(__name__)
_INHERITED = object()


class DoesNotFit(Exception):
    """This TensorRT-LLM lacks something that the hook needs."""


def find(module: str, name: str) -> Any:
    try:
        return getattr(__import__(module, fromlist=[name]), name)  # `name` may be a submodule
    except (ImportError, AttributeError) as error:
        raise DoesNotFit(f"{module}.{name} is missing ({error})") from error


def require(needs: Iterable[str]) -> None:
    if problem := shapes.misfit(needs, _live_shape):
        raise DoesNotFit(problem)


def _live_shape(module: str, path: Sequence[str]) -> shapes.Shape | None:
    try:
        found = functools.reduce(getattr, path, importlib.import_module(f"tensorrt_llm.{module}"))
    except (ModuleNotFoundError, AttributeError):
        return None
    if not inspect.isfunction(found):
        return shapes.Shape(None)
    return shapes.Shape(inspect.signature(found).parameters, inspect.iscoroutinefunction(found))


class Patcher:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        original = vars(owner).get(name, _INHERITED)
        setattr(owner, name, replacement)
        self._undo.append(lambda: delattr(owner, name) if original is _INHERITED else setattr(owner, name, original))

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


class Installation:
    """The hooks of one process, and how each fared."""

    def __init__(self) -> None:
        self.states: dict[str, tuple[str, str]] = {}  # name: applied, skipped or unfit; and why
        self._patchers: list[Patcher] = []

    def new_patcher(self) -> Patcher:
        self._patchers.append(Patcher())
        return self._patchers[-1]

    def apply(self, hooks: Iterable[Hook], skip: Collection[str], *context: Any) -> None:
        """Each hook's `install` gets a Patcher, and then the context."""
        for hook in hooks:
            if hook.name in skip and not self.is_applied(hook.name):
                self.states[hook.name] = "skipped", "--harmony-skip"
            elif not self.is_applied(hook.name):
                self.states[hook.name] = self._install(hook, *context)

    def is_applied(self, name: str) -> bool:
        return self.states.get(name, ("",))[0] == "applied"

    def undo(self) -> None:
        while self._patchers:
            self._patchers.pop().undo()
        self.states.clear()

    def _install(self, hook: Hook, *context: Any) -> tuple[str, str]:
        patcher = self.new_patcher()
        try:
            require(hook.needs)
            if hook.module:
                importlib.import_module(f"{__package__}.{hook.module}").install(patcher, *context)
        except Exception as error:
            patcher.undo()
            if not isinstance(error, DoesNotFit):
                logger.exception("Installing the hook %s failed", hook.name)
            return "unfit", str(error)
        return "applied", ""
