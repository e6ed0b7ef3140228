"""Hook `request-fields`: takes the fields that we honour out of a request before upstream validates it."""

import json
from collections.abc import Collection, Iterable
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from ...api import body
from ...api.errors import BadRequest, error_response
from ..patcher import Patcher
from . import chat_request, responses_request
from .on_server import on_server
from .routes import CHAT, RESPONSES, hooked_routes, route_of

_TAKEN = "trtllm_harmony.taken"
_FOR_UPSTREAM = {CHAT: chat_request.for_upstream, RESPONSES: responses_request.for_upstream}


def install(patcher: Patcher) -> None:
    on_server(patcher, _attach)


def _attach(server: Any) -> None:
    # Only where our hooks will honour them: a field taken out and then ignored would be a silent fault.
    if getattr(server, "use_harmony", False) and (routes := hooked_routes(server.app)):
        server.app.add_middleware(_TakeFields, routes=routes)


def fields_of(request: Any, raw_request: Any, names: Iterable[str]) -> dict[str, Any]:
    """The request as the client meant it: what upstream validated, with what was taken out put back."""
    fields = {name: _plain(getattr(request, name, None)) for name in names}
    taken: dict[str, Any] = getattr(raw_request, "scope", {}).get(_TAKEN, {})
    return fields | taken


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.model_dump(by_alias=True) if hasattr(value, "model_dump") else value


class _TakeFields:
    def __init__(self, app: ASGIApp, routes: Collection[str]) -> None:
        self._app, self._routes = app, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = route_of(scope)
        if route is None or route not in self._routes:
            return await self._app(scope, receive, send)
        try:
            request = body.parse_object(await body.read_bytes(receive))
            rewritten, taken = _FOR_UPSTREAM[route](request)
        except BadRequest as error:
            return await error_response(error)(scope, receive, send)
        except body.ClientGone:
            return None
        raw = json.dumps(rewritten).encode()
        headers = [
            (name, value) for name, value in scope["headers"] if name not in (b"content-length", b"transfer-encoding")
        ]
        scope.update({"headers": [*headers, (b"content-length", b"%d" % len(raw))], _TAKEN: taken})
        return await self._app(scope, body.replaying(raw, receive), send)
