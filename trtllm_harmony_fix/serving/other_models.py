"""Watches other models' replies for calls that were left as text. It changes nothing."""

import asyncio
import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..api.body import load_json
from ..api.errors import BadRequest
from ..harmony.faults import Fault
from .asgi import peek_body
from .metrics import Metrics

logger = logging.getLogger(__name__)
_MAX_WATCHED_BYTES = 16 << 20
_BAR = "[|\N{FULLWIDTH VERTICAL LINE}]"
CALL_MARKUP = re.compile(
    rf"</?(?:\w+:)?tool_call>|<function=|<TOOLCALL>|\[TOOL_CALLS\]|<{_BAR}(?:python_tag|tool.call|DSML)|to=functions\."
)
_TEXT_KEYS = ("content", "reasoning_content", "text")


class LostCallWatch:
    def __init__(self, metrics: Metrics, *, has_parser: bool) -> None:
        self._metrics, self._owes_warning = metrics, not has_parser

    async def __call__(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        (raw, receive), reply = await peek_body(receive), bytearray()
        if not (raw and b'"tools"' in raw and await asyncio.to_thread(_offers_tools, raw)):
            return await app(scope, receive, send)
        if self._owes_warning:
            self._owes_warning = False
            logger.warning(
                "A request offers tools, but no --tool_parser is set, so calls will come back as plain text."
            )

        async def send_and_watch(message: Message) -> None:
            if message["type"] == "http.response.body" and len(reply) < _MAX_WATCHED_BYTES:
                reply.extend(message.get("body", b""))
                is_whole = not message.get("more_body")
                if is_whole and (reply_id := await asyncio.to_thread(lost_call_in, bytes(reply))):
                    self._metrics.record_faults(reply_id, [Fault.CALL_LEFT_AS_TEXT], "outcome=unchanged")
            await send(message)

        return await app(scope, receive, send_and_watch)


def _offers_tools(request: bytes) -> bool:
    try:
        fields = load_json(request)
    except (ValueError, RecursionError, BadRequest):
        return False  # upstream's route will report the bad body
    return isinstance(fields, dict) and bool(fields.get("tools")) and fields.get("tool_choice") != "none"


def lost_call_in(reply: bytes) -> str | None:
    """The reply's id if its text holds tool-call markup but it delivers no call, and otherwise None.

    The reply may be from chat or Responses, whole or streamed.
    """
    events = [line[5:] for line in reply.split(b"\n") if line.startswith(b"data:")] or [reply]
    reply_id, texts = None, []
    for node in _objects([_parsed(event) for event in events]):
        if node.get("tool_calls") or node.get("type") == "function_call":
            return None
        reply_id = reply_id or node.get("id")
        texts += [text for key in _TEXT_KEYS if isinstance(text := node.get(key), str)]
    return str(reply_id or "unknown") if CALL_MARKUP.search("".join(texts)) else None


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _objects(item)
    elif isinstance(value, dict):
        yield value
        for key in ("choices", "delta", "message", "response", "output", "content"):
            yield from _objects(value.get(key))


def _parsed(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None  # an event that is not JSON, such as [DONE]
