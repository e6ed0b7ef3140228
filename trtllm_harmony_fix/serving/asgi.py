"""ASGI helpers for reading bodies, adding headers, sending errors and noticing a disconnect."""

import asyncio
import collections
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..api.body import compact
from ..api.errors import TOO_MANY, Failure, anthropic_error, openai_error, status_of
from ..api.limits import MAX_BYTES, too_large
from ..turn.result import TurnError

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
REQUEST_ID = "x-request-id"
NO_BUFFERING = ("x-accel-buffering", "no")  # without it, nginx passes a stream on in a few lumps
STREAM_HEADERS = Headers(
    dict([("content-type", "text/event-stream; charset=utf-8"), ("cache-control", "no-cache"), NO_BUFFERING])
).raw
_SMALL_BODY = 64 << 10  # bytes
_RETRY_SECONDS = 10


class ClientGone(Exception):
    pass


def path_of(scope: Scope) -> str:
    """The request's path without the server's root path or a trailing slash."""
    return str(scope["path"]).removeprefix(scope.get("root_path", "")).rstrip("/")


async def read_body(receive: Receive) -> bytes:
    chunks, size = [], 0
    while (message := await receive())["type"] == "http.request":
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size > MAX_BYTES:
            raise too_large(None, f"The body is larger than {MAX_BYTES >> 20} MiB.")
        if not message.get("more_body"):
            return b"".join(chunks)
    raise ClientGone


async def peek_body(receive: Receive) -> tuple[bytes | None, Receive]:
    """Returns the body, and a `receive` from which the route can read it again.

    The body is None if it is over the size limit, or if the client left before sending all of it.
    """
    unread, size = collections.deque([await receive()]), 0
    while unread[-1].get("more_body") and (size := size + len(unread[-1].get("body", b""))) <= MAX_BYTES:
        unread.append(await receive())
    if unread[-1]["type"] == "http.request" and not unread[-1].get("more_body"):
        raw = b"".join(message.get("body", b"") for message in unread)
        return raw, replaying(raw, receive)

    return None, _unread_first(unread, receive)


def at_end_of_body(receive: Receive, action: Callable[[], object]) -> Receive:
    async def receive_and_watch() -> Message:
        if (message := await receive())["type"] == "http.request" and not message.get("more_body"):
            action()
        return message

    return receive_and_watch


def replaying(raw: bytes, receive: Receive) -> Receive:
    """A `receive` that yields `raw` as the body, and then the client's later messages, such as its disconnect."""
    return _unread_first(collections.deque([{"type": "http.request", "body": raw, "more_body": False}]), receive)


def _unread_first(unread: collections.deque[Message], receive: Receive) -> Receive:
    async def receive_again() -> Message:
        return unread.popleft() if unread else await receive()

    return receive_again


async def whole_reply(app: ASGIApp, scope: Scope, receive: Receive) -> tuple[int, bytes]:
    """Sends a request of our own through `app`, and returns the reply's status and body."""
    sent: list[Message] = []

    async def keep(message: Message) -> None:
        sent.append(message)

    await app(scope, receive, keep)
    return sent[0]["status"], b"".join(message.get("body", b"") for message in sent)


def echoing_request_id(scope: Scope, send: Send) -> Send:
    """A `send` that repeats the client's X-Request-Id in the reply."""
    given = Headers(scope=scope).get(REQUEST_ID)
    return with_header(send, REQUEST_ID, given) if given else send


def with_header(send: Send, name: str, value: str) -> Send:
    async def send_with_header(message: Message) -> None:
        if message["type"] == "http.response.start":
            message.setdefault("headers", [])
            MutableHeaders(scope=message).setdefault(name, value)
        await send(message)

    return send_with_header


def is_worth_reading(scope: Scope) -> bool:
    """False if no route matches the request and its body may be large: reading that would only end in a 404."""
    length = Headers(scope=scope).get("content-length", "")
    if length.isdecimal() and int(length) <= _SMALL_BODY:
        return True
    return any(route.matches(scope)[0] is not Match.NONE for route in scope["app"].routes)


def json_response(text: str) -> Response:
    return Response(text, media_type="application/json")


def error_response(error: Failure, scope: Scope) -> Response:
    body = anthropic_error(error) if path_of(scope).startswith(MESSAGES) else openai_error(error)
    headers = {} if isinstance(error, TurnError) and error.retry_may_help else {"x-should-retry": "false"}
    if status_of(error) == TOO_MANY:
        headers = {"retry-after": str(_RETRY_SECONDS)}
    return Response(compact(body), status_of(error), headers, "application/json")


async def while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Runs `work`, and cancels it as soon as the client disconnects.

    An ASGI server may notice a disconnect only at the next write, which in a long prefill is too late.
    """

    async def disconnected() -> None:
        while (await receive())["type"] != "http.disconnect":
            await asyncio.sleep(0)

    tasks = [asyncio.ensure_future(work), asyncio.ensure_future(disconnected())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    ending, _ = await asyncio.gather(*tasks, return_exceptions=True)
    # Some ASGI servers raise OSError when the client has gone.
    if isinstance(ending, Exception) and not isinstance(ending, OSError):
        raise ending
