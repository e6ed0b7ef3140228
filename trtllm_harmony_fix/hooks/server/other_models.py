"""Hook `other-models`: watches other models' replies for calls that were left as text. It changes nothing."""

import logging
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...api import body
from ...api.lost_calls import lost_call_in, offers_tools
from ...harmony.faults import Fault
from ..patcher import Patcher
from .on_server import on_server
from .routes import CHAT, RESPONSES, route_of
from .state import STATE

logger = logging.getLogger(__name__)
_MAX_WATCHED_BYTES = 16 << 20


def install(patcher: Patcher) -> None:
    on_server(patcher, _attach)


def _attach(server: Any) -> None:
    if not getattr(server, "use_harmony", False):
        server.app.add_middleware(_Watch, has_parser=bool(getattr(server, "tool_parser", None)))


class _Watch:
    def __init__(self, app: ASGIApp, has_parser: bool) -> None:
        self._app, self._owes_warning = app, not has_parser

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if route_of(scope) not in (CHAT, RESPONSES):
            return await self._app(scope, receive, send)
        try:
            raw = await body.read_bytes(receive, limit=None)
        except body.ClientGone:
            return None
        if not offers_tools(raw):
            return await self._app(scope, body.replaying(raw, receive), send)
        if self._owes_warning:
            self._owes_warning = False
            logger.warning(
                "A request offers tools, but no --tool_parser is set, so calls will come back as plain text."
            )
        reply = bytearray()

        async def send_and_watch(message: Message) -> None:
            if message["type"] == "http.response.body" and len(reply) < _MAX_WATCHED_BYTES:
                reply.extend(message.get("body", b""))
                if not message.get("more_body") and (reply_id := lost_call_in(bytes(reply))):
                    STATE.ledger.record_faults(reply_id, [Fault.CALL_LEFT_AS_TEXT], "outcome=unchanged")
            await send(message)

        return await self._app(scope, body.replaying(raw, receive), send_and_watch)
