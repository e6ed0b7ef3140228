"""Whether the engine can still be waited for."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ..harmony.faults import Fault
from ..turn.result import TurnError

T = TypeVar("T")


class EngineHealth:
    """Every wait for the engine goes through it, so that it can end them all. Only the event loop changes it."""

    def __init__(self, on_end: Callable[[], None] = lambda: None) -> None:
        self.steps, self._on_end = 0, on_end
        self._waiting: dict[asyncio.Task[Any], float] = {}  # since when
        self._ended_by: tuple[Fault, str] | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    @property
    def longest_wait(self) -> float:
        now = time.monotonic()
        return now - min(self._waiting.copy().values(), default=now)  # a copy, since the watchdog's thread asks

    @property
    def has_ended(self) -> bool:
        return self._ended_by is not None

    @property
    def is_dead(self) -> bool:
        return self._ended_by is not None and self._ended_by[0] is Fault.ENGINE_ERROR

    def raise_if_ended(self) -> None:
        if self._ended_by:
            raise TurnError(*self._ended_by, retry_may_help=True) from None

    async def wait_for(self, step: Awaitable[T]) -> T:
        task = asyncio.current_task()
        assert task
        self._waiting[task] = time.monotonic()
        try:
            output = await step
        except asyncio.CancelledError:
            self.raise_if_ended()
            raise
        finally:
            del self._waiting[task]
        self.steps += 1  # a client that gives up is no sign of life
        return output

    def end(self, fault: Fault, advice: str) -> None:
        """Every open turn gets this error, and so does every later one."""
        self._ended_by = self._ended_by or (fault, advice)
        for task in self._waiting:
            task.cancel()
        self._on_end()
