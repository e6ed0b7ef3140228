"""Runs a request's turns and delivers them over HTTP, whole or as a stream, in any of the formats."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ..harmony.transcript import Text
from ..turn.result import Result, TurnError
from ..turn.runner import Turn
from .errors import error_response

KEEP_ALIVE_SECONDS = 10.0
_CLIENT_CLOSED_REQUEST = 499
logger = logging.getLogger(__name__)


@dataclass
class PromptUsage:
    tokens: int = 0
    cached_tokens: int = 0


class Writer(Protocol):
    """One reply's format. The methods that return text give whole SSE frames, or none."""

    id: str

    def opening(self) -> str: ...
    def step(self, choice: int, texts: list[Text]) -> str: ...
    def keep_alive(self) -> str: ...
    def closing(self, results: Sequence[Result]) -> str: ...
    def failure(self, error: TurnError) -> str: ...
    def body(self, results: Sequence[Result]) -> dict[str, Any]: ...


class Reply:
    """Takes over turns that have been started. However it ends, none is left running and each goes to `record`."""

    def __init__(
        self,
        turns: Sequence[Turn],
        writer: Writer,
        record: Callable[[str, Turn], None],
        before_closing: Callable[[Sequence[Result]], Awaitable[None]] | None = None,
    ) -> None:
        self._turns, self._writer, self._record, self._before_closing = turns, writer, record, before_closing
        self._streamed = turns[0].rules.streamed
        self._frames: asyncio.Queue[str | None] = asyncio.Queue()
        self._opening = writer.opening() if self._streamed else ""
        self._work = asyncio.ensure_future(self._run())
        self._work.add_done_callback(self._clean_up)

    async def response(self, receive: Receive | None) -> Response:
        if self._streamed:
            return _EventStream(self._stream(), self._work)
        await _until_done_or_disconnected(self._work, receive)
        if self._work.cancelled() or not self._work.done():
            return Response(status_code=_CLIENT_CLOSED_REQUEST)
        ending = self._work.result()
        return error_response(ending) if isinstance(ending, TurnError) else JSONResponse(ending)

    async def _run(self) -> Any:
        """The closing frames or the body, or the error in their place."""
        tasks = [
            asyncio.ensure_future(turn.run(functools.partial(self._emit, i))) for i, turn in enumerate(self._turns)
        ]
        try:
            results = await asyncio.gather(*tasks)
            if self._before_closing:
                await self._before_closing(results)
            return self._writer.closing(results) if self._streamed else self._writer.body(results)
        except TurnError as error:
            return error
        except Exception:
            logger.exception("request=%s failed after its turn had ended", self._writer.id)
            return TurnError.internal()
        finally:
            for task in tasks:
                task.cancel()

    def _emit(self, choice: int, texts: list[Text]) -> None:
        if self._streamed and (frames := self._writer.step(choice, texts)):
            self._frames.put_nowait(frames)

    def _clean_up(self, _: object) -> None:
        self._frames.put_nowait(None)
        for turn in self._turns:
            turn.abort()
            self._record(self._writer.id, turn)

    async def _stream(self) -> AsyncIterator[str]:
        loop = asyncio.get_running_loop()
        last_sent = loop.time()
        timer: asyncio.TimerHandle

        def keep_alive() -> None:
            nonlocal timer, last_sent
            if self._work.done():
                return
            if loop.time() >= last_sent + KEEP_ALIVE_SECONDS:
                self._frames.put_nowait(self._writer.keep_alive())
                last_sent = loop.time()
            timer = loop.call_at(last_sent + KEEP_ALIVE_SECONDS, keep_alive)

        timer = loop.call_later(KEEP_ALIVE_SECONDS, keep_alive)
        try:
            if self._opening:
                yield self._opening
            while (frames := await self._frames.get()) is not None:
                last_sent = loop.time()
                yield frames
            if not self._work.cancelled():
                ending = self._work.result()
                yield self._writer.failure(ending) if isinstance(ending, TurnError) else ending
        finally:
            timer.cancel()
            self._work.cancel()


class _EventStream(StreamingResponse):
    """Starlette may notice a disconnect only at the next write, which in a long prefill is too late."""

    def __init__(self, frames: AsyncIterator[str], work: "asyncio.Future[Any]") -> None:
        super().__init__(frames, media_type="text/event-stream")
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.ensure_future(self.stream_response(send))
        try:
            await _until_done_or_disconnected(sending, receive)
        finally:
            self._work.cancel()
        # An OSError is how some servers report that the client has gone.
        if sending.done() and not sending.cancelled() and not isinstance(sending.exception(), OSError):
            sending.result()


async def _until_done_or_disconnected(work: "asyncio.Future[Any]", receive: Receive | None) -> None:
    async def disconnected(receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            await asyncio.sleep(0)

    tasks = [work, asyncio.ensure_future(disconnected(receive))] if receive else [work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
