"""Lets upstream's handler build the prompt and sampling parameters, and takes over when it reaches the engine."""

import contextvars
import dataclasses
import functools
import inspect
import logging
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from ...turn.rules import Rules
from ...turn.runner import Turn
from ..patcher import Patcher, find
from .engine import EngineCall
from .state import STATE
from .vocabulary import upstream_vocabulary

logger = logging.getLogger(__name__)
_waiting: contextvars.ContextVar["Takeover | None"] = contextvars.ContextVar("harmony_takeover", default=None)


class _TakenOver(BaseException):
    """Leaves upstream's handler, which turns every Exception into a reply."""


def install(patcher: Patcher) -> None:
    base = find("tensorrt_llm.llmapi.llm", "BaseLLM")
    original = base.generate_async
    if getattr(original, "is_harmony_hook", False):
        return
    positional = list(inspect.signature(original).parameters)[1:]

    @functools.wraps(original)
    def generate_async(self: Any, *args: Any, **kwargs: Any) -> Any:
        takeover = _waiting.get()
        if takeover is None or takeover.is_over:
            return original(self, *args, **kwargs)
        arguments = dict(zip(positional, args, strict=False)) | kwargs
        takeover.start(EngineCall(self, original, arguments, takes_cache_salt="cache_salt" in positional))
        raise _TakenOver

    generate_async.is_harmony_hook = True  # type: ignore[attr-defined]
    patcher.replace(base, "generate_async", generate_async)


class Takeover:
    call: EngineCall

    def __init__(self, server: Any, raw_request: Any, rules: Rules) -> None:
        self.turns: list[Turn] = []
        self.is_over = False
        self._server, self._raw_request, self._rules = server, raw_request, rules

    async def run(self, handler: Callable[[], Awaitable[Any]]) -> Any:
        """None once the turns have started. Otherwise upstream's own response, which is its refusal."""
        token = _waiting.set(self)
        try:
            return await handler()
        except _TakenOver:
            return None
        finally:
            self.is_over = True
            _waiting.reset(token)

    def start(self, call: EngineCall) -> None:
        """Runs inside upstream's handler, so that a prompt which the engine refuses gets upstream's usual error."""
        self.call, call.on_first_token = call, self._note_first_token
        rules = dataclasses.replace(self._rules, max_tokens=call.params.max_tokens)
        vocabulary = upstream_vocabulary()
        try:
            for engine in call.engines(rules, cache_may_be_spoilt=STATE.cache_may_be_spoilt):
                self.turns.append(Turn(engine, vocabulary, rules, STATE.settings.resumes))
                self.turns[-1].start()
        except BaseException:
            for turn in self.turns:
                turn.abort()
            raise

    async def report_metrics(self, _: object = None) -> None:
        """Upstream's per-request metrics are fed by the part of its handler that we skip."""
        if extract := getattr(self._server, "_extract_metrics", None):
            for result in self.call.finished:
                try:
                    await extract(result, self._raw_request)
                except Exception:
                    logger.exception("Upstream's metrics could not record a request")

    def _note_first_token(self) -> None:
        clock = getattr(sys.modules[type(self._server).__module__], "get_steady_clock_now_in_seconds", None)
        state = getattr(self._raw_request, "state", None)
        if clock and state is not None and not hasattr(state, "server_first_token_time"):
            state.server_first_token_time = clock()
