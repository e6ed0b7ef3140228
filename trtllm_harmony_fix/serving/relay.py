"""Carries upstream's reply to the client, so that a client that reads slowly does not keep its place in the queue."""

import asyncio

from starlette.types import Message, Send

from . import reply
from .asgi import STREAM_HEADERS


class Relay:
    def __init__(self, send: Send, *, is_streamed: bool, names_events: bool) -> None:
        self._send, self._is_streamed = send, is_streamed
        self._error_event = b"event: error\ndata: %s\n\n" if names_events else b"data: %s\n\n"
        self._messages: asyncio.Queue[Message | None] = asyncio.Queue()
        self._has_begun = self._is_late_error = False

    async def take(self, message: Message) -> None:
        """Upstream calls this in place of `send`. It queues the message, and never waits."""
        self._messages.put_nowait(message)

    def close(self) -> None:
        self._messages.put_nowait(None)

    async def run(self) -> None:
        """Sends the queued messages to the client, until the reply ends or `close` is called."""
        keeping_alive = asyncio.ensure_future(self._keep_alive()) if self._is_streamed else None
        try:
            while message := await self._messages.get():
                await self._pass_on(message)
                if message["type"] == "http.response.body" and not message.get("more_body"):
                    break
        finally:
            if keeping_alive:
                keeping_alive.cancel()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(reply.KEEP_ALIVE_SECONDS)
            if self._messages.empty():
                await self.take({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
                await self.take({"type": "http.response.body", "body": b"\n", "more_body": True})

    async def _pass_on(self, message: Message) -> None:
        if message["type"] != "http.response.start":
            body = message.get("body", b"")
            await self._send({**message, "body": self._error_event % body} if self._is_late_error else message)
        elif self._has_begun:  # the status has gone out, so an error can only be an event
            self._is_late_error = message["status"] != 200
        else:
            self._has_begun = True
            await self._send(message)
