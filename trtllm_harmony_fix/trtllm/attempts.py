"""TensorRT-LLM's `generate_async`, as the Engine that a turn needs."""

import asyncio
import copy
import logging
import types
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..harmony.faults import Fault
from ..harmony.tokens import CALL, CHANNEL
from ..serving.backend import PromptLimit
from ..serving.health import EngineHealth
from ..turn.engine import Attempt, Step, Submission
from ..turn.result import TurnError
from . import grammar
from .refusals import as_refusal
from .steps import StepOutput, take_step

logger = logging.getLogger(__name__)
_MOST_TOKENS = 2**31 - 1
_FINAL = 17196  # the word "final"


@dataclass
class Tally:
    """What the engine has done for one engine request.

    If the request has several choices, `tokens` counts the first.
    """

    cached_tokens: int = 0
    steps: int = 0
    tokens: int = 0


@dataclass
class EngineCall:
    """The state that is shared by all the engine requests made for one client request."""

    generate: Callable[..., Any]
    prompt: list[int]
    params: Any  # SamplingParams
    arguments: dict[str, Any] = field(default_factory=dict)
    health: EngineHealth = field(default_factory=EngineHealth)
    shares_request: bool = False  # its choices are sequences of one engine request
    has_own_grammar: bool = False  # the client sent a grammar, which nothing but the engine checks
    # Makes a grammar from a tool's schema. None without xgrammar.
    call_grammar: Callable[[Mapping[str, Any]], Any] | None = None
    prompt_limit: PromptLimit | None = None
    max_seq_len: int | None = None
    speculates: bool = False
    draft_length: int | None = None  # None unless every step drafts the same number of tokens
    salts_after_damage: bool = False
    postproc: Callable[[], Any] | None = None  # makes the PostprocParams, if there are postprocess workers
    on_first_step: Callable[[], None] = lambda: None
    latest: dict[int, "EngineRequest"] = field(default_factory=dict)  # by choice
    tallies: list[Tally] = field(default_factory=list)  # one for each engine request that was submitted

    def submit(self, choice: int, submission: Submission, params: Any, **changes: Any) -> "EngineRequest":
        self.health.raise_if_ended()
        prompt = [*self.prompt, *submission.prefix]
        params.stop_token_ids = copy.copy(params.stop_token_ids)  # upstream extends it in place
        # With no `max_tokens`, the worker would let the reply run into the room that drafts need.
        room = self.max_seq_len - len(prompt) if self.max_seq_len else None
        params.max_tokens = room if submission.max_tokens is None else min(submission.max_tokens, room or _MOST_TOKENS)
        if self.call_grammar and submission.arguments_schema is not None:
            params.guided_decoding = self.call_grammar(submission.arguments_schema)
        else:
            params.guided_decoding = grammar.fitted(params.guided_decoding, submission)
        if not (is_first := choice not in self.latest):
            params.min_tokens = None
        arguments = self.arguments | ({"_postproc_params": self.postproc()} if self.postproc else {}) | changes
        try:
            promise = self.generate(inputs=prompt, sampling_params=params, **arguments)
        except Exception as error:
            if refusal := as_refusal(error, on_submitting=True):
                raise refusal from error
            raise
        self.latest[choice] = EngineRequest(
            promise, self.health, self.on_first_step if is_first and not choice else None
        )
        self.tallies.append(self.latest[choice].tally)
        return self.latest[choice]


class EngineRequest:
    def __init__(self, promise: Any, health: EngineHealth, on_first_step: Callable[[], None] | None = None) -> None:
        self.promise, self._health, self._on_first_step = promise, health, on_first_step
        self.tally = Tally()
        self._cursors = types.SimpleNamespace()
        self._last: StepOutput | None = None
        self._results = aiter(promise)
        self._aborted = False

    def __aiter__(self) -> "EngineRequest":
        return self

    async def __anext__(self) -> Step:
        return _step(*(await self.next_output()).outputs[0])

    async def next_output(self) -> StepOutput:
        self._health.raise_if_ended()
        try:
            result = await self._health.wait_for(anext(self._results))
            if problem := getattr(result, "error", None):
                raise RuntimeError(problem)
        except TurnError:
            raise
        except Exception as error:
            if refusal := as_refusal(error):
                raise refusal from error
            raise
        output = getattr(result.outputs[0], "_postprocess_result", None)
        if not isinstance(output, StepOutput):
            output = take_step(result, self._cursors)
        elif output is self._last:
            raise RuntimeError("the postprocess worker returned nothing")
        if self._last is None and self._on_first_step:
            self._on_first_step()
        self._last, tally = output, self.tally
        tally.cached_tokens, tally.steps = output.cached_tokens, output.engine_steps or tally.steps + 1
        tally.tokens += len(output.outputs[0][0])
        return output

    @property
    def has_output(self) -> bool:
        return self._last is not None

    def abort(self) -> None:
        if self.promise.finished or self._aborted or self._health.is_dead:  # an abort sent to a dead engine can block
            return
        self._aborted = True
        try:
            self.promise.abort()
        except Exception:
            logger.exception("Aborting an engine request failed")


def _step(tokens: list[int], finish: Any) -> Step:
    if finish not in (None, "stop", "length"):
        raise RuntimeError(f"the request ended as {finish!r}")
    return Step(tokens, finish)


class OwnRequests:
    """The Engine for one choice.

    Each attempt is a streamed engine request of its own, since an abort ends all choices of a request.
    """

    def __init__(self, call: EngineCall, choice: int) -> None:
        self.speculates = call.speculates
        # A disaggregated generation server cannot prefill, so it cannot resume a turn.
        self.can_resubmit = "disaggregated_params" not in call.arguments
        self._call, self._choice = call, choice
        self._changes: dict[str, Any] = {"streaming": True}

    def fits(self, prefix_length: int) -> bool:
        limit = self._call.prompt_limit
        return not limit or len(self._call.prompt) + prefix_length <= limit.longest

    def submit(self, submission: Submission) -> Attempt:
        params = copy.copy(self._call.params)
        params.n = params.best_of = 1
        if params.seed is not None:
            params.seed = (params.seed + self._choice) % 2**64  # or the choices would all be the same
        if submission.after_damage and self._call.salts_after_damage:
            self._changes["cache_salt"] = uuid.uuid4().hex
        is_awaited = self._call.has_own_grammar and grammar.starts_at_the_answer(params.guided_decoding)
        if self._call.has_own_grammar and submission.answer == "begun":
            raise TurnError(Fault.TOKEN_LOOP, "Under a grammar it cannot be resumed. Try again.", retry_may_help=True)
        request = self._call.submit(self._choice, submission, params, **self._changes)
        return _UnderGrammar(request) if is_awaited and submission.answer == "ahead" else request


class _UnderGrammar:
    """An attempt under the client's grammar.

    It fails if the model stops with neither a call nor a final channel. The grammar begins at the header of the final
    answer, so an answer anywhere else has escaped it.
    """

    def __init__(self, request: EngineRequest) -> None:
        self._request = request

    def abort(self) -> None:
        self._request.abort()

    async def __aiter__(self) -> AsyncIterator[Step]:
        has_begun, last = False, CHANNEL  # the prompt may end in <|channel|>
        async for step in self._request:
            for token in step.tokens:
                has_begun, last = has_begun or (last, token) == (CHANNEL, _FINAL), token
            if step.finish == "stop" and last != CALL and not has_begun:
                advice = "What it wrote was outside the grammar's reach. Try again."
                raise TurnError(Fault.NO_ANSWER, advice, retry_may_help=True)
            yield step


class SharedRequest:
    """One engine request for all choices.

    Choices that the engine ranks against each other, or that another server prefilled, cannot be submitted separately.
    """

    def __init__(self, call: EngineCall) -> None:
        self.call = call
        self._lock = asyncio.Lock()
        self._outputs: dict[int, tuple[list[int], str | None]] = {}

    async def output(self, index: int) -> Step:
        async with self._lock:
            request = self.call.latest[0]
            while not (self._outputs and request.promise.finished):
                for choice, (tokens, finish) in enumerate((await request.next_output()).outputs):
                    earlier, ended = self._outputs.get(choice, ([], None))
                    self._outputs[choice] = (earlier, ended) if ended else (earlier + tokens, finish)
        return _step(*self._outputs[index])


class SharedChoice:
    can_resubmit = False

    def __init__(self, shared: SharedRequest, index: int) -> None:
        self.speculates = shared.call.speculates
        self._shared, self._call, self._index = shared, shared.call, index

    def fits(self, prefix_length: int) -> bool:
        return True

    def submit(self, submission: Submission) -> Attempt:
        if not self._call.latest:
            self._call.submit(0, submission, copy.copy(self._call.params), streaming=False)
        return self

    async def __aiter__(self) -> AsyncIterator[Step]:
        yield await self._shared.output(self._index)

    def abort(self) -> None:
        self._call.latest[0].abort()
