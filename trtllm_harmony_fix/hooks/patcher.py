"""Replaces upstream's attributes, and puts them back."""

import functools
import importlib
import logging
from collections.abc import Callable
from typing import Any, TypeVar

from ..base.catalogue import HOOKS, Fit
from ..trtllm.lookup import DoesNotFit, locate

logger = logging.getLogger(__name__)
Function = Callable[..., Any]
_Result = TypeVar("_Result")
_INHERITED = object()


class Patcher:
    """The patches of one hook."""

    def __init__(self, hook: str = "") -> None:
        self._hook = hook
        self.failure: str | None = None  # the first exception that `guarded` caught
        self._undo: list[Callable[[], None]] = []

    def replace(self, holder: Any, name: str, replacement: Any) -> None:
        original = vars(holder).get(name, _INHERITED)
        setattr(holder, name, replacement)
        self._undo.append(lambda: delattr(holder, name) if original is _INHERITED else setattr(holder, name, original))

    def wrap(self, holder: Any, name: str) -> Callable[[Function], None]:
        """A decorator that replaces `holder.name`. The decorated function gets the original, and then its arguments."""

        def put_in_place(function: Function) -> None:
            @functools.wraps(original := getattr(holder, name))
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return function(original, *args, **kwargs)

            self.replace(holder, name, wrapper)

        return put_in_place

    def guarded(self, work: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result | None:
        """Calls `work`, and returns None if it raises. The first exception is logged, and kept in `failure`.

        Hooks use this inside the engine, where an exception would fail every request.
        """
        try:
            return work(*args, **kwargs)
        except Exception as error:
            if not self.failure:
                self.failure = f"{type(error).__name__}: {error}"[:300]
                logger.exception("The hook %s failed. Wherever it does, the engine goes on without it.", self._hook)
            return None

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


class Installation:
    """The hooks of one process, and how each fared."""

    def __init__(self) -> None:
        self.fits: dict[str, Fit] = {}
        self._patchers: dict[str, Patcher] = {}

    def apply(self, name: str, *arguments: Any) -> Fit:
        """Installs a hook, unless it is applied already. Its `install` gets a Patcher, and then `arguments`."""
        if not self.is_applied(name):
            self.fits[name] = self._install(name, *arguments)
        return self.fits[name]

    def present_fit(self, name: str) -> Fit | None:
        """The hook's state now. An applied hook counts as failed once `Patcher.guarded` has caught an exception."""
        failure = patcher.failure if (patcher := self._patchers.get(name)) else None
        return Fit("failed", failure) if failure else self.fits.get(name)

    @property
    def incompatibilities(self) -> dict[str, str]:
        return {name: fit.detail for name, fit in self.fits.items() if fit.state == "unfit"}

    def is_applied(self, name: str) -> bool:
        return self.fits.get(name) == Fit("applied")

    def undo(self) -> None:
        while self._patchers:
            self._patchers.popitem()[1].undo()
        self.fits.clear()

    def _install(self, name: str, *arguments: Any) -> Fit:
        patcher = Patcher(name)
        try:
            for need in HOOKS[name].needs:
                locate(need)
            module = f"{__package__}.in_{HOOKS[name].kind}.{name.replace('-', '_')}"
            importlib.import_module(module).install(patcher, *arguments)
        except Exception as error:
            patcher.undo()
            if not isinstance(error, DoesNotFit):
                logger.exception("Installing the hook %s failed", name)
            return Fit("unfit", str(error))
        self._patchers[name] = patcher
        return Fit("applied")
