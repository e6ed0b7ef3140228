"""While a person reads an answer, has the engine read the prompt that their next message will begin with.

A final answer drops the reasoning before it from the prompt, so the next prompt shares little with the engine's cache.
"""

import asyncio
import collections
import contextvars
import logging
from array import array
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from .backend import ReadPrefix
from .metrics import Metrics

logger = logging.getLogger(__name__)
SLICE_TOKENS = 2048  # a client's request waits for at most one slice
PAUSE_SECONDS = 0.1  # a program that sends its next request at once should find the engine free
_FEWEST_TOKENS = 64  # fewer uncached tokens are not worth an engine request
_SURELY_CACHED = 256  # tokens; a shorter prefix may not fill a block of the cache
_MOST_WAITING = 8


@dataclass(eq=False)
class NextPrompt:
    """The start of a conversation's next prompt."""

    owner: str
    tokens: "array[int]"
    read: ReadPrefix
    position: int  # the tokens before this index are in the engine's cache
    requests_ended: int  # `Traffic.ended` when `position` was true; any later request may have evicted those tokens


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (i for i, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


class ReadAhead:
    """Reads next prompts into the KV cache while no request is running, a slice at a time, the newest prompt first."""

    def __init__(self, metrics: Metrics) -> None:
        self.is_on = True
        self._totals, self._traffic = metrics.totals, metrics.traffic
        self._waiting: collections.deque[NextPrompt] = collections.deque(maxlen=_MOST_WAITING)
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_reading = self._last_slice_missed = False

    def offer(self, owner: str, read: ReadPrefix, encode: Callable[[], Awaitable[tuple[list[int], int]]]) -> None:
        """Queues a conversation's next prompt.

        It must be called before the current request ends. `encode` returns the start of the next prompt, and how many
        of its tokens are already cached.
        """
        if not self.is_on:
            return
        work = self._run(owner, read, encode, self._traffic.ended + 1)
        # The task outlives the request, so it gets an empty context.
        task = contextvars.Context().run(asyncio.create_task, work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def note_prompt(self, owner: str, prompt: list[int]) -> None:
        """Drops any queued prompt that this request's prompt starts with, since the request reads the rest itself."""
        for waiting in list(self._waiting):
            length = len(waiting.tokens)
            if waiting.owner == owner and length <= len(prompt) and waiting.tokens == array("I", prompt[:length]):
                self._waiting.remove(waiting)

    def stop(self) -> None:
        """Turns reading ahead off.

        A slice that is under way is not aborted, because on older releases an abort spoils the cache.
        """
        self.is_on = False
        self._waiting.clear()
        for task in self._tasks:
            task.cancel()

    async def _run(
        self, owner: str, read: ReadPrefix, encode: Callable[[], Awaitable[tuple[list[int], int]]], requests_ended: int
    ) -> None:
        try:
            tokens, cached = await encode()
            if len(tokens) - cached >= _FEWEST_TOKENS:
                self._waiting.append(NextPrompt(owner, array("I", tokens), read, cached, requests_ended))
            del tokens, encode  # this task may go on to read other conversations
            if not self._is_reading:
                await self._read_all()
        except Exception:
            logger.exception("Reading ahead failed. The next request will read its own prompt.")

    async def _read_all(self) -> None:
        self._is_reading = True
        try:
            while self._waiting:
                await self._traffic.idle()
                ended = self._traffic.ended
                await asyncio.sleep(PAUSE_SECONDS)
                while self._waiting and not self._traffic.running and self._traffic.ended == ended:
                    await self._read_slice(self._waiting[-1])
        finally:
            self._is_reading = False

    async def _read_slice(self, prompt: NextPrompt) -> None:
        if prompt.requests_ended != self._traffic.ended:
            # Other requests may have evicted the prefix, so start again. Slices that are still cached cost next to
            # nothing, but a slice that follows a gap in the cache could take a minute.
            prompt.position, prompt.requests_ended = 0, self._traffic.ended
        start, end = prompt.position, min(prompt.position + SLICE_TOKENS, len(prompt.tokens))
        try:
            cached = await prompt.read(prompt.tokens[:end].tolist())
        except Exception as error:
            logger.warning("The engine failed a request that read ahead, so that prompt is left unread: %s", error)
            return self._discard(prompt)
        self._totals["read_ahead_tokens"] += end - min(cached, end)
        prompt.position = end
        if end == len(prompt.tokens):
            self._discard(prompt)
        if not cached and start >= _SURELY_CACHED and self._last_slice_missed:
            logger.warning("The engine reuses no cached prompt, so reading ahead is turned off.")
            self.stop()
        self._last_slice_missed = not cached
        return None

    def _discard(self, prompt: NextPrompt) -> None:
        if prompt in self._waiting:
            self._waiting.remove(prompt)
