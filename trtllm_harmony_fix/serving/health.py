"""Tracks who is waiting for the engine, and fails them all when the engine dies or the server stops."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ..harmony.faults import Fault
from ..turn.result import TurnError

T = TypeVar("T")


class EngineHealth:
    """Every wait for the engine goes through `wait_for`, so that `end` can fail them all.

    Only the event loop changes this object.
    """

    def __init__(self, on_end: Callable[[], None] = lambda: None) -> None:
        self.steps, self._on_end = 0, on_end
        self._waiting: dict[asyncio.Task[Any], float] = {}  # when each task began to wait
        self._ended_by: tuple[Fault, str] | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    @property
    def longest_wait(self) -> float:
        now = time.monotonic()
        # The dict is copied because the watchdog's thread reads this property.
        return now - min(self._waiting.copy().values(), default=now)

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
        self.steps += 1  # only an output counts: a cancelled wait does not show that the engine is alive
        return output

    def end(self, fault: Fault, advice: str) -> None:
        """Fails every open turn, and every later one, with this fault."""
        self._ended_by = self._ended_by or (fault, advice)
        for task in self._waiting:
            task.cancel()
        self._on_end()
