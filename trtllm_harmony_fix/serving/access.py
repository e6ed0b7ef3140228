"""Who gets in: the keys, and the web pages that may call. It is outermost, so it covers every route of any model."""

import hmac
from collections.abc import Sequence
from contextvars import ContextVar

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from ..api.errors import BadRequest
from ..base.keys import KeyRing, digest_of
from ..base.origins import is_allowed
from .asgi import error_response, path_of

CURRENT_OWNER = ContextVar("owner", default="")  # for the hooks inside upstream's handlers, which have no scope
_OWNER, _KEY_NAME = "trtllm_harmony.owner", "trtllm_harmony.key_name"
_SHOWS_EVERY_PROMPT = "/kv_cache_events"
_POLICY_VIOLATION = 1008


def owner_of(scope: Scope) -> str:
    """Whose data this request may use. It follows the key itself, since a name or a place can pass to another."""
    return str(scope.get(_OWNER, ""))


def key_name_of(scope: Scope) -> str:
    """For the queue, the log and the figures. Like the owner, it is empty on a server with no keys."""
    return str(scope.get(_KEY_NAME, ""))


class OriginCheck:
    """ASGI middleware. CORS alone would hide the reply from a page, but still let its request run."""

    def __init__(self, app: ASGIApp, named: Sequence[str]) -> None:
        self._app, self._named = app, named
        self._with_cors = CORSMiddleware(
            app, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not (origin := (headers := Headers(scope=scope)).get("origin")):
            return await self._app(scope, receive, send)
        if is_allowed(origin, headers.get("host", ""), self._named):
            return await self._with_cors(scope, receive, send)
        message = (
            f"A web page at {origin[:200]!a} may not call this server. To allow it, name that origin in the server's "
            "--harmony-allow-origin."
        )
        return await _refuse(BadRequest(None, message, code="origin_not_allowed", status=403), scope, receive, send)


class KeyCheck:
    """ASGI middleware. It never reads the body."""

    def __init__(self, app: ASGIApp, keys: KeyRing) -> None:
        self._app, self._keys = app, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (scope.get("method") in ("GET", "HEAD") and path_of(scope) == "/health"):
            return await self._app(scope, receive, send)
        offered, keys = _offered_keys(Headers(scope=scope)), self._keys.current()
        # Either header will do: a client may also send a key that it has for another server.
        found = [key for given in map(digest_of, offered) for key in keys if hmac.compare_digest(given, key.digest)]
        if not found:
            problem = "The API key is not one of this server's." if offered else "This server needs an API key."
            message = f"{problem} Send one of its keys in the header `Authorization`, as a bearer, or in `x-api-key`."
            return await _refuse(BadRequest(None, message, code="invalid_api_key", status=401), scope, receive, send)
        if path_of(scope) == _SHOWS_EVERY_PROMPT and found[0] != keys[0]:
            message = "This route shows the prompts of every key, so only the server's first key may use it."
            return await _refuse(BadRequest(None, message, code="first_key_only", status=403), scope, receive, send)
        scope[_OWNER], scope[_KEY_NAME] = found[0].digest.hex(), found[0].name
        CURRENT_OWNER.set(scope[_OWNER])
        return await self._app(scope, receive, send)


def _offered_keys(headers: Headers) -> list[str]:
    scheme, _, token = headers.get("authorization", "").strip().partition(" ")
    keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [key.strip() for key in keys if key.strip()]


async def _refuse(error: BadRequest, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket":
        return await WebSocketClose(_POLICY_VIOLATION, error.code)(scope, receive, send)
    response = error_response(error, scope)
    if error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return await response(scope, receive, send)
