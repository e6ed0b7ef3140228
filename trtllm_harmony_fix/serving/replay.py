"""Captures as a backend, and a server that plays them through the real service."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Response
from starlette.types import Scope

from ..api.request import Request
from ..api.store import Store
from ..turn.options import TurnOptions
from ..turn.recorded import RecordedEngine
from .capture import Capture
from .metrics import Metrics
from .middleware import ROUTE_OF_SWITCH, HarmonyMiddleware, Setup
from .service import Service, ServiceSettings


class _CapturedJob:
    cached_tokens, drafts = 0, None

    def __init__(self, capture: Capture, request: Request) -> None:
        self.options, self.vocabulary = _overriding(capture.options, request), capture.vocabulary()
        self.given_prompt: list[int] = []
        self.ignored: Collection[str] = ()
        self.values_in_force: Mapping[str, Any] = {}
        self._capture, self._choices = capture, request.choices

    def engines(self, prompt: list[int]) -> Sequence[RecordedEngine]:
        return [RecordedEngine(self._capture.attempts) for _ in range(self._choices)]

    async def prefill_only(self, prompt: list[int]) -> None:
        return None

    def prefix_reader(self) -> None:
        return None

    async def report(self) -> None:
        """A replay has no engine, so there are no engine metrics to feed."""


class _Captures:
    """A request's `model` picks a capture by name. Any other model gets them in turn."""

    model, vocabulary, known_fields = "", None, ()

    def __init__(self, captures: Mapping[str, Capture]) -> None:
        self._captures, self._in_turn = captures, itertools.cycle(captures.values())

    def prompt_limit(self, request: Request) -> None:
        return None

    def job(self, request: Request, scope: Scope) -> _CapturedJob:
        return _CapturedJob(self._captures.get(request.model) or next(self._in_turn), request)


def replay_app(captures: Mapping[str, Capture]) -> FastAPI:
    app, metrics, backend = FastAPI(openapi_url=None), Metrics(), _Captures(captures)
    service = Service(backend, ServiceSettings(), metrics)
    setup = Setup(metrics, lambda: {"replay": True, "hooks": []}, service, ROUTE_OF_SWITCH.values(), Store())
    app.add_middleware(HarmonyMiddleware, setup=setup)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        listed = [{"id": name, "object": "model", "created": 0, "owned_by": "replay"} for name in captures]
        return {"object": "list", "data": listed}

    @app.get("/health")
    async def health() -> Response:
        return Response()

    return app


def _overriding(captured: TurnOptions, request: Request) -> TurnOptions:
    """The capture's options hold wherever the request gives none of its own."""
    asked, unset = vars(request.options), vars(TurnOptions())
    given = {
        name: value for name, value in asked.items() if value != unset[name] and name not in ("tools", "hold_arguments")
    }
    given |= {"tools": asked["tools"]} if request.mentions_tools else {}
    return dataclasses.replace(captured, **given | {"streamed": asked["streamed"]})
