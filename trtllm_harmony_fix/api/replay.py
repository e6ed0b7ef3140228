"""An OpenAI-compatible server that plays captures through the real turn runner and wire code."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response

from .. import __version__
from ..turn.ledger import Ledger
from ..turn.recorded import RecordedEngine
from ..turn.rules import Rules
from ..turn.runner import Turn
from . import body, options
from .capture import Capture
from .chat import ChatWriter
from .errors import BadRequest, error_response
from .reply import PromptUsage, Reply
from .responses import ResponsesWriter
from .responses_options import Declared, responses_options
from .status import add_status_routes

MAX_CHOICES = 128


def replay_turn(capture: Capture, rules: Rules) -> tuple[Turn, RecordedEngine]:
    engine = RecordedEngine(capture.attempts)
    turn = Turn(engine, capture.vocabulary(), rules, resumes=len(capture.attempts) - 1)
    turn.start()
    return turn, engine


def replay_app(captures: Mapping[str, Capture]) -> FastAPI:
    """A request's `model` picks a capture by name. Any other model gets them in turn."""
    app, ledger, in_turn = FastAPI(openapi_url=None), Ledger(), itertools.cycle(captures.values())

    def start_turns(fields: options.Fields, rules: Rules, count: int = 1) -> list[Turn]:
        capture = captures.get(options.get(fields, "model", str) or "") or next(in_turn)
        return [replay_turn(capture, _overriding(capture.rules, rules, fields))[0] for _ in range(count)]

    def record(request_id: str, turn: Turn) -> None:
        ledger.record(request_id, turn.history)

    @app.exception_handler(BadRequest)
    async def refuse(request: Request, error: BadRequest) -> Response:
        return error_response(error)

    @app.exception_handler(body.ClientGone)
    async def hang_up(request: Request, error: body.ClientGone) -> Response:
        return Response(status_code=400)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        fields = body.parse_object(await body.read_bytes(request.receive))
        rules, count = options.chat_rules(fields), options.positive(fields, "n") or 1
        options.get(fields, "stream_options", dict)
        if count > MAX_CHOICES:
            raise BadRequest("n", f"must be {MAX_CHOICES} or less.")
        await options.check_schemas(rules, "response_format")
        turns = start_turns(fields, rules, count)
        return await Reply(turns, ChatWriter(fields, turns, PromptUsage()), record).response(request.receive)

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        fields = body.parse_object(await body.read_bytes(request.receive))
        read = responses_options(fields)
        await options.check_schemas(read.rules, "text.format")
        turns = start_turns(fields, read.rules)
        read.rules = turns[0].rules
        for tool in read.rules.offer.tools.values():
            if not tool.built_in:
                read.declared.setdefault(tool.name, Declared(tool, {"name": tool.name}, None))
        return await Reply(turns, ResponsesWriter(fields, read, PromptUsage()), record).response(request.receive)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        listed = [{"id": name, "object": "model", "created": 0, "owned_by": "replay"} for name in captures]
        return {"object": "list", "data": listed}

    @app.get("/health")
    async def health() -> Response:
        return Response()

    add_status_routes(app, lambda: {"version": __version__, "replay": True, "hooks": [], "counters": ledger.snapshot()})
    return app


def _overriding(captured: Rules, asked: Rules, fields: options.Fields) -> Rules:
    """The capture's rules hold wherever the request gives none of its own."""
    given = {name: value for name, value in vars(asked).items() if value or (value == 0 and value is not False)}
    if "tools" in fields or "tool_choice" in fields:
        given["offer"] = asked.offer if asked.offer or fields.get("tool_choice") != "auto" else captured.offer
    given["streamed"] = asked.streamed
    return dataclasses.replace(captured, **given)
