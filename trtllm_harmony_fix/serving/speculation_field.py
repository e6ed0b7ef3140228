"""Handles the request field `speculation` on the routes that upstream answers, which would refuse it as unknown."""

import asyncio
import re
from collections.abc import Callable
from contextvars import ContextVar

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send

from ..api.body import compact, load_json
from ..api.errors import BadRequest
from . import asgi

_ESCAPED_LETTER = re.compile(rb"\\u00[67]")


class SpeculationField:
    """ASGI middleware that takes the field `speculation` out of a request's body.

    For `"speculation": false` it calls `needs_salt`, which may refuse the request, and stores the result in
    `is_draftless`.
    """

    def __init__(self, app: ASGIApp, needs_salt: Callable[[], bool], is_draftless: ContextVar[bool]) -> None:
        self._app, self._needs_salt, self._is_draftless = app, needs_salt, is_draftless

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_draftless = False
        if _may_have_field(scope):
            raw, receive = await asgi.peek_body(receive)
            is_named = raw and (b"speculation" in raw or _ESCAPED_LETTER.search(raw))
            if raw and is_named and (taken := await asyncio.to_thread(_split_off_field, raw)):
                speculation, raw = taken
                is_draftless = not speculation and self._needs_salt()
                MutableHeaders(scope=scope)["content-length"] = str(len(raw))
                await receive()  # discard the original body
                receive = asgi.replaying(raw, receive)
        # Set for every request, since one can inherit the context of the previous request on its connection.
        self._is_draftless.set(is_draftless)
        await self._app(scope, receive, send)


def _may_have_field(scope: Scope) -> bool:
    if scope["type"] != "http" or scope["method"] != "POST" or not asgi.path_of(scope).startswith("/v1/"):
        return False
    return asgi.is_worth_reading(scope) and not Headers(scope=scope).get("content-type", "").startswith("multipart/")


def _split_off_field(raw: bytes) -> tuple[bool, bytes] | None:
    """Whether the request allows speculation, and the body without that field. None if the field is not found."""
    try:
        body = load_json(raw)
        if not isinstance(body, dict) or "speculation" not in body:
            return None
        value, rest = body.pop("speculation"), compact(body).encode()
    except (ValueError, RecursionError, BadRequest):
        return None  # upstream's route will report the bad body
    if not isinstance(value, bool | None):
        raise BadRequest("speculation", "must be true or false.")
    return value is not False, rest
