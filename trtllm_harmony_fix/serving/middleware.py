"""The one middleware: it gives the routes of gpt-oss to the service, and guards what it leaves to upstream."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .. import __version__
from ..api.body import compact
from ..api.chat_request import parse_chat
from ..api.errors import FAILURES, BadRequest, no_compaction
from ..api.messages_request import parse_messages
from ..api.responses_request import parse_responses
from ..api.store import Store
from ..turn.result import TurnError
from . import asgi
from .access import owner_of
from .asgi import CHAT, MESSAGES, RESPONSES
from .guard import Guard, is_msgpack
from .health import EngineHealth
from .metrics import Metrics, accepted_drafts
from .models import is_about_models, models_response
from .other_models import LostCallWatch
from .prometheus import prometheus_text, with_our_metrics
from .service import Parse, Service
from .turn_queue import TurnQueue
from .upstream_turns import HEALTH_GENERATE, UpstreamTurns, may_generate

logger = logging.getLogger(__name__)
ROUTE_OF_SWITCH = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}
_ROUTE_OF_COUNT = {f"{MESSAGES}/count_tokens": MESSAGES, f"{RESPONSES}/input_tokens": RESPONSES}


@dataclass(frozen=True)
class Setup:
    metrics: Metrics
    status: Callable[[], dict[str, Any]]  # the part of the status that the middleware cannot work out itself
    service: Service | None = None
    routes: Collection[str] = ()  # the routes that the service answers
    store: Store | None = None
    guard: Guard = Guard()  # noqa: RUF009 (it is frozen)
    health: EngineHealth = field(default_factory=EngineHealth)
    queue: TurnQueue = field(default_factory=TurnQueue)
    watch: LostCallWatch | None = None
    joins_prometheus: bool = False
    at_start: Sequence[Callable[[ASGIApp], Awaitable[None]]] = ()  # once the model has loaded, before any request
    at_shutdown: Sequence[Callable[[], None]] = ()  # before upstream stops its engine
    after_shutdown: Sequence[Callable[[], None]] = ()


class HarmonyMiddleware:
    def __init__(self, app: ASGIApp, setup: Setup) -> None:
        self._app, self._setup = app, setup
        self._upstream_turns = UpstreamTurns(app, setup.queue, setup.health, setup.metrics)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            receive = functools.partial(self._receive_in_lifespan, receive)
            return await self._app(scope, receive, functools.partial(self._send_in_lifespan, send))
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if self._setup.service:
            send = asgi.echoing_request_id(scope, send)
        path, traffic = asgi.path_of(scope), self._setup.metrics.traffic
        try:
            with contextlib.ExitStack() as running:
                if path == HEALTH_GENERATE:
                    running.enter_context(traffic.request())
                elif scope["method"] == "POST":  # a POST counts as running only once its whole body has arrived
                    receive = asgi.at_end_of_body(receive, lambda: running.enter_context(traffic.request()))
                return await self._route(path, scope, receive, send)
        except FAILURES as error:
            return await asgi.error_response(error, scope)(scope, receive, send)
        except asgi.ClientGone:
            return None

    async def _receive_in_lifespan(self, receive: Receive) -> Message:
        if (message := await receive())["type"] == "lifespan.shutdown":
            for action in self._setup.at_shutdown:
                action()
        return message

    async def _send_in_lifespan(self, send: Send, message: Message) -> None:
        """Runs our start-up and shutdown actions as upstream completes its own.

        Start-up handlers would not do, because an app with a lifespan of its own ignores them.
        """
        if message["type"] == "lifespan.startup.complete":
            for action in self._setup.at_start:
                await action(self)
        elif message["type"].startswith("lifespan.shutdown"):
            if self._setup.service:
                await asyncio.to_thread(self._setup.service.close)  # after SIGTERM, uvicorn lets no exit handler run
            for last_action in self._setup.after_shutdown:
                last_action()
        await send(message)

    async def _route(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        setup, method = self._setup, scope["method"]
        if response := self._immediate_response(method, path, scope):
            return await response(scope, receive, send)
        if method == "GET" and setup.service and is_about_models(path):
            context = setup.status().get("context")
            listed = await models_response(self._app, context and context["tokens"], scope, receive)
            return await listed(scope, receive, send)
        if method == "GET" and path == "/prometheus/metrics" and setup.joins_prometheus:
            return await with_our_metrics(self._app, self._status, scope, receive, send)
        if method == "POST" and setup.service and _ROUTE_OF_COUNT.get(path, path) in setup.routes:
            return await self._serve(setup.service, path, scope, receive, send)
        if method in ("POST", "PUT", "PATCH") and setup.guard.facts and asgi.is_worth_reading(scope):
            return await self._pass_on(path, await asgi.read_body(receive), scope, receive, send)
        if path == HEALTH_GENERATE and setup.guard.facts:
            return await self._upstream_turns.answer(b"", scope, receive, send)
        if method == "POST" and setup.watch and path in (CHAT, RESPONSES):
            return await setup.watch(self._app, scope, receive, send)
        return await self._app(scope, receive, send)

    async def _serve(self, service: Service, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        raw = await asgi.read_body(receive)
        if "x-trtllm-msgpack" in Headers(scope=scope) and is_msgpack(raw) and self._setup.guard.facts:
            if not self._setup.metrics.totals["passed_to_upstream"]:
                logger.warning("Bodies in msgpack go to TensorRT-LLM's own handler, where tool calls can be lost.")
            self._setup.metrics.totals["passed_to_upstream"] += 1
            return await self._pass_on(path, raw, scope, receive, send)
        try:
            parse = self._parser(path, scope)
            answer = functools.partial(_count, service) if path in _ROUTE_OF_COUNT else service.answer
            return await asgi.while_connected(answer(parse, raw, scope, receive, send), receive)
        except FAILURES:
            raise
        except Exception as error:
            logger.exception("A request to %s failed unexpectedly", path)
            raise TurnError.internal() from error

    async def _pass_on(self, path: str, raw: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        self._setup.health.raise_if_ended()
        try:
            raw = await self._setup.guard.passed_on(path, raw)
        except BadRequest as refusal:
            self._setup.metrics.totals["guard_rejections"] += refusal.param == "tools"
            raise
        if may_generate(path):
            return await self._upstream_turns.answer(raw, scope, receive, send)
        MutableHeaders(scope=scope)["content-length"] = str(len(raw))
        return await self._app(scope, asgi.replaying(raw, receive), send)

    def _parser(self, path: str, scope: Scope) -> Parse:
        if path.startswith(RESPONSES):
            return functools.partial(parse_responses, store=self._store(scope))
        return parse_chat if path == CHAT else functools.partial(parse_messages, only_counts=path != MESSAGES)

    def _store(self, scope: Scope) -> Store | None:
        return self._setup.store and self._setup.store.of(owner_of(scope))

    def _immediate_response(self, method: str, path: str, scope: Scope) -> Response | None:
        if path in ("/health", HEALTH_GENERATE) and self._setup.health.has_ended:
            return Response("The engine is not running. See the server's log.", 503)
        if method == "GET" and path == "/harmony/status":
            return asgi.json_response(compact(self._status()))
        if method == "GET" and path == "/harmony/metrics":
            return Response(prometheus_text(self._status()), media_type="text/plain; version=0.0.4")
        if method == "POST" and path == f"{RESPONSES}/compact" and RESPONSES in self._setup.routes:
            raise no_compaction()
        parent, _, response_id = path.rpartition("/")
        if parent != RESPONSES or RESPONSES not in self._setup.routes or method not in ("GET", "DELETE"):
            return None
        if not (store := self._store(scope)):
            raise BadRequest(None, "This server stores no responses.")
        if method == "GET":
            return asgi.json_response(store.body(response_id))
        store.delete(response_id)
        return asgi.json_response(compact({"id": response_id, "object": "response", "deleted": True}))

    def _status(self) -> dict[str, Any]:
        setup = self._setup
        status: dict[str, Any] = {"version": __version__, **setup.status(), **setup.metrics.to_json(setup.queue)}
        guard = setup.guard.to_json() | {"passed_to_upstream": setup.metrics.totals["passed_to_upstream"]}
        return status | {"guard": guard, "drafts": accepted_drafts(status.get("workers", ()))}


async def _count(service: Service, parse: Parse, raw: bytes, scope: Scope, receive: Receive, send: Send) -> None:
    count = {"input_tokens": await service.count_tokens(parse, raw, owner_of(scope))}
    kind = {"object": "response.input_tokens"} if asgi.path_of(scope).startswith(RESPONSES) else {}
    await asgi.json_response(compact(kind | count))(scope, receive, send)
