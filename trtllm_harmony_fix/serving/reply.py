"""Runs a request's turns and delivers them over HTTP, whole or as a stream, in any dialect."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable, Sequence

from starlette.types import Receive, Scope, Send

from ..api.errors import FAILURES, Failure
from ..api.request import Writer
from ..turn.result import Event, Outcome, TurnError, TurnResult
from ..turn.runner import Turn
from .access import refuse_if_key_is_gone
from .asgi import STREAM_HEADERS, error_response, json_response
from .turn_queue import Place

KEEP_ALIVE_SECONDS = 10.0
# A stream's HTTP status waits this long for the first token, so that the engine's refusal can be HTTP 400.
STATUS_SECONDS = 2.0
logger = logging.getLogger(__name__)


class Reply:
    """The HTTP reply to one request.

    However the reply ends, no turn is left running or waiting, and each turn that began is passed to `record`.
    """

    def __init__(
        self,
        turns: Sequence[Turn],
        writer: Writer,
        record: Callable[[str, Turn], None],
        before_closing: Callable[[], Awaitable[None]],
        on_step: Callable[[int], None] = lambda choice: None,
        on_results: Callable[[Sequence[TurnResult]], None] = lambda results: None,
        places: Sequence[Place] = (),  # each turn's place in the queue
    ) -> None:
        self._turns, self._writer, self._record, self._before_closing = turns, writer, record, before_closing
        self._on_step, self._on_results, self._places = on_step, on_results, places
        self._is_streamed = turns[0].options.streamed
        self._has_begun = False
        self._frames: asyncio.Queue[str | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._last_sent = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.ensure_future(self._send_frames(send))
        if self._is_streamed:
            self._timer = self._loop.call_later(min(STATUS_SECONDS, KEEP_ALIVE_SECONDS), self._keep_alive)
        try:
            ending = await self._ending(scope)
            if self._has_begun:
                self._frames.put_nowait(ending if isinstance(ending, str) else self._writer.failure(ending))
                self._frames.put_nowait(None)
                await sending
            else:
                response = json_response(ending) if isinstance(ending, str) else error_response(ending, scope)
                await response(scope, receive, send)
        finally:
            sending.cancel()

    async def _ending(self, scope: Scope) -> str | Failure:
        """Runs the turns. Returns a stream's closing frames, a whole reply's body, or the error that replaces them."""
        try:
            try:
                results = await self._run_turns(scope)
            except FAILURES:
                await self._before_closing()
                raise
            await self._before_closing()
            ending = self._writer.closing(results) if self._is_streamed else self._writer.body(results)
            self._on_results(results)  # every call has its id by now, and the client cannot have answered yet
            return ending
        except FAILURES as error:
            return error
        except Exception:
            logger.exception("request=%.100a failed outside its turn", self._writer.id)
            return TurnError.internal()
        finally:
            if self._timer:
                self._timer.cancel()

    async def _run_turns(self, scope: Scope) -> list[TurnResult]:
        tasks: list[asyncio.Future[TurnResult]] = []
        otherwise = Outcome.DISCONNECTED
        try:
            for choice, turn in enumerate(self._turns):
                tasks.append(asyncio.ensure_future(self._run_turn(choice, scope)))
                await asyncio.sleep(0)  # many choices of a long prompt take a while to submit
                if tasks[-1].done() and not turn.history.attempts:
                    break  # the engine did not take this choice, which fails the reply
            return await asyncio.gather(*tasks)
        except Exception:
            otherwise = Outcome.CANCELLED
            raise
        finally:
            for place in reversed(self._places):  # last first, or a freed slot would go to a waiting choice
                place.leave()
            for task, turn in zip(tasks, self._turns, strict=False):
                task.cancel()
                turn.abort()
                turn.history.outcome = turn.history.outcome or otherwise
                self._record(self._writer.id, turn)
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _run_turn(self, choice: int, scope: Scope) -> TurnResult:
        place = self._places[choice] if self._places else None
        if place:
            await place.wait()
            refuse_if_key_is_gone(scope)
        result = await self._turns[choice].run(functools.partial(self._emit, choice))
        if place:
            place.leave()
        return result

    def _emit(self, choice: int, events: list[Event]) -> None:
        self._on_step(choice)
        if self._is_streamed:
            if not self._has_begun:
                self._begin()
            if frames := self._writer.write(choice, events):
                self._frames.put_nowait(frames)

    def _begin(self) -> None:
        self._has_begun = True
        self._frames.put_nowait(self._writer.opening())

    def _keep_alive(self) -> None:
        if not self._has_begun:
            self._begin()
        if self._loop.time() >= self._last_sent + KEEP_ALIVE_SECONDS:
            if self._frames.empty():  # otherwise the client is not reading, and keep-alives would pile up
                self._frames.put_nowait(self._writer.keep_alive())
            self._last_sent = self._loop.time()
        self._timer = self._loop.call_at(self._last_sent + KEEP_ALIVE_SECONDS, self._keep_alive)

    async def _send_frames(self, send: Send) -> None:
        frames = await self._frames.get()
        await send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        while frames is not None:
            if frames:
                self._last_sent = self._loop.time()
                await send({"type": "http.response.body", "body": frames.encode(), "more_body": True})
            frames = await self._frames.get()
        await send({"type": "http.response.body", "body": b""})
