"""Holds the turns that the engine has no slot for, and lets the keys take turns."""

import asyncio
import collections
import contextlib
import itertools
import math
from collections.abc import AsyncIterator

from ..api.errors import too_many_waiting

MAX_WAITING = 1024  # turns of one key; a benchmark client sends 1,000 at once by default


class Place:
    """A turn's place: first in the queue, and then in the engine, until `leave` is called."""

    def __init__(self, queue: "TurnQueue", key: str, slots: int) -> None:
        self.key, self.slots, self.is_let_in = key, slots, asyncio.Event()
        self._queue = queue

    async def wait(self) -> None:
        await self.is_let_in.wait()

    def leave(self) -> None:
        """Gives the place up. Calling it again does nothing."""
        self._queue.remove(self)


class TurnQueue:
    """A free slot goes to the key that was let in longest ago. Each key's own turns keep their order."""

    def __init__(self, slots: int | None = None) -> None:
        self.slots = slots
        self._free = slots or math.inf
        self._waiting: dict[str, collections.OrderedDict[Place, None]] = {}  # by key
        self._running: set[Place] = set()
        self._last_let_in: dict[str, int] = {}
        self._clock = itertools.count(1)

    @property
    def waiting(self) -> dict[str, int]:
        return {key: len(places) for key, places in self._waiting.items()}

    @property
    def running(self) -> collections.Counter[str]:
        return collections.Counter(place.key for place in self._running)

    def refuse_if_full(self, key: str, turns: int = 1) -> None:
        if len(self._waiting.get(key, ())) + turns > MAX_WAITING:
            raise too_many_waiting(MAX_WAITING)

    def join(self, key: str, sequences: int = 1) -> Place:
        """Queues a turn that needs one slot for each sequence. If it needs more slots than exist, it takes them all."""
        place = Place(self, key, min(sequences, self.slots or sequences))
        self._waiting.setdefault(key, collections.OrderedDict())[place] = None
        self._let_in()
        return place

    @contextlib.asynccontextmanager
    async def slot(self, key: str) -> AsyncIterator[None]:
        place = self.join(key)
        try:
            await place.wait()
            yield
        finally:
            place.leave()

    def remove(self, place: Place) -> None:
        if place in self._running:
            self._running.remove(place)
            self._free += place.slots
        elif place in self._waiting.get(place.key, ()):
            self._stop_waiting(place)
        self._let_in()

    def let_all_in(self) -> None:
        """Lets every turn in. It is called when the engine has ended, so that each turn gets that error at once."""
        self._free = math.inf
        self._let_in()

    def _let_in(self) -> None:
        while self._waiting:
            key = min(self._waiting, key=lambda key: self._last_let_in.get(key, 0))
            if (place := next(iter(self._waiting[key]))).slots > self._free:
                return  # the others wait too, or smaller turns could overtake this one for ever
            self._stop_waiting(place)
            self._running.add(place)
            self._free -= place.slots
            self._last_let_in[key] = next(self._clock)
            place.is_let_in.set()

    def _stop_waiting(self, place: Place) -> None:
        del self._waiting[place.key][place]
        if not self._waiting[place.key]:
            del self._waiting[place.key]
