"""Hook `prometheus`: adds our counters to upstream's /prometheus/metrics, where that is on."""

from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...api.status import prometheus_text
from ..patcher import Patcher
from .on_server import on_server
from .state import STATE

_PATH = "/prometheus/metrics"


def install(patcher: Patcher) -> None:
    on_server(patcher, _attach)


def _attach(server: Any) -> None:
    if any(getattr(route, "path", None) == _PATH for route in server.app.routes):
        server.app.add_middleware(_AppendOurs)


class _AppendOurs:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "GET" or scope["path"].rstrip("/") != _PATH:
            return await self._app(scope, receive, send)
        # Ask for plain text: nothing can follow gzip's end, or OpenMetrics' `# EOF`.
        scope["headers"] = [header for header in scope["headers"] if header[0] not in (b"accept", b"accept-encoding")]
        ours = b""

        async def send_with_ours(message: Message) -> None:
            nonlocal ours
            if message["type"] == "http.response.start" and message["status"] == 200:
                ours = prometheus_text(STATE.status()).encode()
                message["headers"] = [header for header in message["headers"] if header[0].lower() != b"content-length"]
            elif message["type"] == "http.response.body" and not message.get("more_body"):
                message["body"] = message.get("body", b"") + ours
            await send(message)

        return await self._app(scope, receive, send_with_ours)
