"""One short greedy tool request at start-up, by the same route as a client's."""

import asyncio
import json
import logging
from typing import Any

from starlette.types import ASGIApp, Message

from ..harmony.faults import Fault
from ..turn.runner import Turn
from .asgi import CHAT, replaying, whole_reply
from .rome import ROME_REQUEST
from .service import OBSERVER

logger = logging.getLogger(__name__)
TIME_LIMIT = 60.0
# Its own effort and budget, so that the call is reached whatever the server's settings and the model's mood.
_REQUEST = ROME_REQUEST | {"temperature": 0, "reasoning_effort": "low", "thinking_token_budget": 256, "max_tokens": 512}


class SelfTest:
    """Given a result, it does not run."""

    def __init__(self, result: str = "pending", detail: str = "it has not run") -> None:
        self.outcome: dict[str, Any] = {"result": result, "detail": detail}

    @property
    def engine_failed(self) -> bool:
        return Fault.ENGINE_ERROR.code in self.outcome.get("faults", ())

    async def run(self, app: ASGIApp) -> None:
        if self.outcome["result"] != "pending":
            return
        try:
            self.outcome = await asyncio.wait_for(_ask(app), TIME_LIMIT)
        except asyncio.TimeoutError:
            self.outcome = {"result": "failed", "detail": f"no reply within {TIME_LIMIT:g} s"}
        except Exception as error:
            logger.exception("The self-test could not run")
            self.outcome = {"result": "failed", "detail": f"{type(error).__name__}: {error}"}
        level = logging.INFO if self.outcome["result"] == "clean" else logging.WARNING
        logger.log(level, "Self-test: %s (%s).", self.outcome["result"], self.outcome["detail"])


async def _ask(app: ASGIApp) -> dict[str, Any]:
    turns: list[Turn] = []
    scope: dict[str, Any] = {"type": "http", "method": "POST", "path": CHAT, "query_string": b"", "state": {}}
    scope |= {"headers": [(b"content-type", b"application/json")], OBSERVER: lambda _, turn: turns.append(turn)}
    body = json.dumps(_REQUEST | {"model": "self-test"}).encode()
    _, raw = await whole_reply(app, scope, replaying(body, asyncio.Queue[Message]().get))
    reply = json.loads(raw)
    faults = [fault.code for turn in turns for fault in turn.history.faults if fault.is_damage]
    if faults:
        result = "failed" if {"engine_error", "internal_error"} & set(faults) else "damaged"
        return {"result": result, "detail": ", ".join(faults), "faults": faults}
    if not turns or "error" in reply:
        error = reply.get("error")
        detail = error["message"] if isinstance(error, dict) else f"the fix is not in place on {CHAT}"
        return {"result": "failed", "detail": detail, "faults": []}
    if reply["choices"][0]["message"]["tool_calls"]:
        return {"result": "clean", "detail": "a tool call arrived with sound framing", "faults": []}
    return {"result": "no_call", "detail": "the framing was sound, but the model made no call", "faults": []}
