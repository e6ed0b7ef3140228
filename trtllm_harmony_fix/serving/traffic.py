"""Counts the requests that may be using the engine, on every route."""

import asyncio
import contextlib
from collections.abc import Iterator


class Traffic:
    def __init__(self) -> None:
        self.running = 0
        self.ended = 0
        self._is_idle = asyncio.Event()
        self._is_idle.set()

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        self.running += 1
        self._is_idle.clear()
        try:
            yield
        finally:
            self.running -= 1
            self.ended += 1
            if not self.running:
                self._is_idle.set()

    async def idle(self) -> None:
        await self._is_idle.wait()
