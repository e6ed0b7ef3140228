"""The self-test sends a short greedy tool request at start-up, by the same route as a client's.

If the reply is damaged and that could stop the server, it sends a few more.
"""

import asyncio
import json
import logging
from typing import Any

from starlette.types import ASGIApp, Message

from ..harmony.faults import Fault
from ..turn.runner import Turn
from .asgi import CHAT, replaying, whole_reply
from .rome import ROME_QUESTION, ROME_REQUEST
from .service import OBSERVER

logger = logging.getLogger(__name__)
TIME_LIMIT = 60.0
# The self-test sets its own effort and budget, so that the model reaches the call whatever the server's settings.
_OPTIONS = {"temperature": 0, "reasoning_effort": "low", "thinking_token_budget": 256, "max_tokens": 512}
# A greedy model repeats its damage, so only other questions can tell a rare fault from a broken engine.
_QUESTIONS = (
    ROME_QUESTION,
    "Do I need an umbrella in Oslo today?",
    "I land in Buenos Aires in an hour. How warm is it there?",
    "Check the weather for Kyoto, please.",
    "Is it windy in Cape Town right now?",
)
_MAJORITY = len(_QUESTIONS) // 2 + 1


class SelfTest:
    """The self-test and its outcome. If it is built with a result other than "pending", `run` does nothing."""

    def __init__(self, result: str = "pending", detail: str = "it has not run", *, stops_if_damaged: bool = False):
        self.outcome: dict[str, Any] = {"result": result, "detail": detail}
        self.refusal: str | None = None  # why the server must not go on
        self._stops_if_damaged = stops_if_damaged

    async def run(self, app: ASGIApp) -> None:
        if self.outcome["result"] != "pending":
            return
        outcomes = [await _probe(app, _QUESTIONS[0])]
        self.outcome = outcomes[0]
        if self.outcome["result"] == "damaged" and self._stops_if_damaged:
            outcomes += [await _probe(app, question) for question in _QUESTIONS[1:]]
            damaged = sum(outcome["result"] == "damaged" for outcome in outcomes)
            self.outcome["detail"] += f"; {damaged} of {len(outcomes)} different requests were damaged"
            if damaged >= _MAJORITY:
                advice = "Start with --harmony-engine no-speculation. --harmony-skip self-test serves all the same."
                self.refusal = f"most of the self-test's replies were damaged under speculation. {advice}"
        if any(Fault.ENGINE_ERROR.code in outcome.get("faults", ()) for outcome in outcomes):
            self.refusal = "the engine failed the self-test. Its error is above."
        level = logging.INFO if self.outcome["result"] == "clean" else logging.WARNING
        logger.log(level, "Self-test: %s (%s).", self.outcome["result"], self.outcome["detail"])


async def _probe(app: ASGIApp, question: str) -> dict[str, Any]:
    try:
        return await asyncio.wait_for(_ask(app, question), TIME_LIMIT)
    except asyncio.TimeoutError:
        return {"result": "failed", "detail": f"no reply within {TIME_LIMIT:g} s"}
    except Exception as error:
        logger.exception("The self-test could not run")
        return {"result": "failed", "detail": f"{type(error).__name__}: {error}"}


async def _ask(app: ASGIApp, question: str) -> dict[str, Any]:
    turns: list[Turn] = []
    scope: dict[str, Any] = {"type": "http", "method": "POST", "path": CHAT, "query_string": b"", "state": {}}
    scope |= {"headers": [(b"content-type", b"application/json")], OBSERVER: lambda _, turn: turns.append(turn)}
    asked = {"model": "self-test", "messages": [{"role": "user", "content": question}]}
    body = json.dumps(ROME_REQUEST | _OPTIONS | asked).encode()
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
