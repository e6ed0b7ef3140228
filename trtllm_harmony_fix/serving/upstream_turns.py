"""Makes a request that upstream answers wait in our queue too, and counts it for its key."""

import asyncio
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..api.body import load_json, validated
from ..api.errors import FAILURES
from . import asgi, prompt_batches
from .access import key_name_of, refuse_if_key_is_gone
from .completions import COMPLETIONS
from .health import EngineHealth
from .metrics import Metrics
from .relay import Relay
from .safe_values import SafeValues
from .turn_queue import TurnQueue

HEALTH_GENERATE = "/health_generate"
_ABORT_SECONDS = 1.0  # upstream looks this often for a client that has gone, and only then frees its slot
# Finds the counts in a reply's `usage`. The model's text cannot match, because its quotes are escaped.
_USAGE = re.compile(rb'"(prompt|input|cached|completion|output)_tokens": ?(\d+)')
_KINDS = {b"prompt": "prompt", b"input": "prompt", b"cached": "cached"}


def may_generate(path: str) -> bool:
    """Whether a route may use the engine, and so must wait in the queue.

    Unknown routes under /v1/ count too, unless their name shows that they generate nothing.
    """
    return path == HEALTH_GENERATE or (path.startswith("/v1/") and not path.endswith(("tokens", "tokenize", "cancel")))


@dataclass(frozen=True)
class UpstreamTurns:
    app: ASGIApp
    queue: TurnQueue
    health: EngineHealth
    metrics: Metrics

    async def answer(self, raw: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        """Has upstream answer a body that the guard has passed. Raises a Failure only if nothing has been sent."""
        body = await asyncio.to_thread(_fields, raw)
        self.queue.refuse_if_full(key_name_of(scope))
        await asgi.while_connected(_Request(self, scope, body).run(raw, send), receive)


class _Refused(Exception):
    """Upstream's answer to one prompt of several, which becomes the answer to them all."""

    def __init__(self, status: int, body: bytes) -> None:
        self.response = Response(body, status, media_type="application/json")


class _Request:
    def __init__(self, shared: UpstreamTurns, scope: Scope, body: dict[str, Any]) -> None:
        self._shared, self._scope, self._body = shared, scope, body
        self._key, self._path = key_name_of(scope), asgi.path_of(scope)
        values = validated(SafeValues, body)
        self._choices = values.n
        self._sequences = 1 if values.use_beam_search else max(values.n, values.best_of, 1)
        self._prompts = prompt_batches.prompts_of(body) if self._path == COMPLETIONS else [None]
        self._is_streamed = body.get("stream") is True
        self._is_over = asyncio.Event()

    async def run(self, raw: bytes, send: Send) -> None:
        if self._is_streamed:
            send = asgi.with_header(send, *asgi.NO_BUFFERING)
        relay = Relay(send, is_streamed=self._is_streamed, names_events=self._path in (asgi.RESPONSES, asgi.MESSAGES))
        sending = asyncio.ensure_future(relay.run())
        try:
            (failure,) = await asyncio.gather(self._write_reply(raw, relay.take), return_exceptions=True)
            self._is_over.set()
            relay.close()
            await sending
        finally:
            self._is_over.set()
            sending.cancel()
        if failure:
            raise failure

    async def _write_reply(self, raw: bytes, send: Send) -> None:
        try:
            # Sent together, the prompts would all get ahead of other keys' turns.
            if self._key and len(self._prompts) > 1:
                await self._prompt_by_prompt(send)
            else:
                await self._turn(raw, self._sequences * len(self._prompts), send)
        except FAILURES as error:
            await asgi.error_response(error, self._scope)(self._scope, self._disconnect, send)
        except _Refused as refused:
            await refused.response(self._scope, self._disconnect, send)

    async def _prompt_by_prompt(self, send: Send) -> None:
        bodies, numbers = [b""] * len(self._prompts), iter(range(len(self._prompts)))

        async def work_through(numbers: Iterator[int]) -> None:
            for number in numbers:
                bodies[number] = await self._one_prompt(number, send)

        at_once = min(len(bodies), self._shared.queue.slots or len(bodies))
        tasks = [asyncio.ensure_future(work_through(numbers)) for _ in range(at_once)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if not any(bodies):
            return await send({"type": "http.response.body", "body": prompt_batches.END_OF_STREAM})
        whole = await asyncio.to_thread(prompt_batches.merged, bodies, self._choices)
        return await Response(whole, media_type="application/json")(self._scope, self._disconnect, send)

    async def _one_prompt(self, number: int, send: Send) -> bytes:
        """Runs one prompt and returns its reply. A streamed reply is sent on instead, and empty bytes are returned."""
        status, is_stream, kept = 0, False, bytearray()

        async def take(message: Message) -> None:
            nonlocal status, is_stream
            if message["type"] == "http.response.start":
                status = message["status"]
                if is_stream := MutableHeaders(scope=message).get("content-type", "").startswith("text/event-stream"):
                    await send(message)
            elif is_stream:
                events = prompt_batches.renumbered_events(message.get("body", b""), number * self._choices)
                await send({"type": "http.response.body", "body": events, "more_body": True})
            else:
                kept.extend(message.get("body", b""))

        await self._turn(prompt_batches.request_for(self._body, self._prompts[number]), self._sequences, take)
        if status != 200:
            raise _Refused(status, bytes(kept))
        return bytes(kept)

    async def _turn(self, raw: bytes, sequences: int, send: Send) -> None:
        scope = {**self._scope}
        MutableHeaders(scope=scope)["content-length"] = str(len(raw))
        place, tokens, hold_for = self._shared.queue.join(self._key, sequences), dict[str, int](), 0.0

        async def count_and_send(message: Message) -> None:
            if self._key:
                found = _USAGE.findall(message.get("body", b""))
                tokens.update((_KINDS.get(name, "generated"), int(count)) for name, count in found)
            await send(message)

        try:
            await place.wait()
            refuse_if_key_is_gone(scope)
            self._shared.health.raise_if_ended()
            await self._shared.app(scope, asgi.replaying(raw, self._disconnect), count_and_send)
        except asyncio.CancelledError:
            hold_for = _ABORT_SECONDS if place.is_let_in.is_set() else 0.0
            raise
        finally:
            if hold_for:
                asyncio.get_running_loop().call_later(hold_for, place.leave)
            else:
                place.leave()
            if self._key and place.is_let_in.is_set():
                self._shared.metrics.record_upstream_turn(self._key, self._path, tokens)

    async def _disconnect(self) -> Message:
        """A `receive` that reports a disconnect once the request is over. Upstream then aborts what still runs."""
        await self._is_over.wait()
        return {"type": "http.disconnect"}


def _fields(raw: bytes) -> dict[str, Any]:
    try:
        body = load_json(raw)
    except (ValueError, RecursionError):
        return {}  # upstream's route will report the bad body
    return body if isinstance(body, dict) else {}
