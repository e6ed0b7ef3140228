"""Checks API keys and the origins of web pages. These checks are outermost, so they cover every route of any model."""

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

# The request's owner, for the hooks inside upstream's handlers, which cannot see the ASGI scope.
CURRENT_OWNER = ContextVar("owner", default="")
_OWNER, _KEY_NAME, _KEY_RING = "trtllm_harmony.owner", "trtllm_harmony.key_name", "trtllm_harmony.key_ring"
_SHOWS_EVERY_PROMPT = "/kv_cache_events"
_POLICY_VIOLATION = 1008


def owner_of(scope: Scope) -> str:
    """The owner of the stored data that this request may use: the digest of its API key.

    A key's name or its position in the list would not do, since either can pass to another key.
    """
    return str(scope.get(_OWNER, ""))


def key_name_of(scope: Scope) -> str:
    """The name of the request's API key, for the queue, the log and the metrics. Empty on a server with no keys."""
    return str(scope.get(_KEY_NAME, ""))


def refuse_if_key_is_gone(scope: Scope) -> None:
    """Raises BadRequest if the request's API key has been taken away since the request was let in."""
    if (ring := scope.get(_KEY_RING)) and all(key.digest.hex() != scope[_OWNER] for key in ring.current()):
        raise BadRequest(None, "The API key was taken away while this turn waited.", code="invalid_api_key", status=401)


class OriginCheck:
    """ASGI middleware that refuses requests from web pages whose origin is not allowed.

    CORS alone would hide the reply from such a page, but still let its request run.
    """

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
    """ASGI middleware that refuses requests without a valid API key. It never reads the body."""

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
        scope[_OWNER], scope[_KEY_NAME], scope[_KEY_RING] = found[0].digest.hex(), found[0].name, self._keys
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
