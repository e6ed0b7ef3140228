"""Runs a turn to its end: submit, read, and resume after a halt."""

import asyncio
import dataclasses
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from ..harmony.events import Halt, Kind, Segment, Text
from ..harmony.faults import Fault
from ..harmony.tokens import Vocabulary
from . import resume
from .answer import AnswerSoFar
from .engine import Attempt, Engine, PromptTooLong, Refusal, Step
from .options import TurnOptions
from .overrun import Overrun
from .reader import Delivery, Ending, Reader
from .result import Event, Outcome, TurnError, TurnResult
from .resume import AttemptPlan, Decision
from .schemas import SchemaChecker

logger = logging.getLogger(__name__)
_TOOL_NAME_FAULTS = (Fault.UNKNOWN_TOOL, Fault.CALL_NOT_ALLOWED, Fault.AMBIGUOUS_RECIPIENT)
_MAX_NAME = 100  # characters
Emit = Callable[[list[Event]], None]


@dataclass
class History:
    """What happened in a turn, for metrics and captures."""

    outcome: Outcome | None = None
    faults: dict[Fault, int] = field(default_factory=dict)  # each with the position at which it was first seen
    attempts: list[list[Step]] = field(default_factory=list)
    resumes: int = 0
    discarded_tokens: int = 0

    @property
    def was_damaged(self) -> bool:
        return any(fault.is_damage for fault in self.faults)


class Turn:
    def __init__(self, engine: Engine, vocabulary: Vocabulary, options: TurnOptions, checker: SchemaChecker) -> None:
        self.options, self.vocabulary = options, vocabulary
        self.history = History()
        self._engine, self._checker = engine, checker
        self._attempt: Attempt | None = None
        self._reader: Reader | None = None
        self._events: list[Event] = []
        self._overrun_tokens = 0
        self._damage: list[Halt] = []
        # The last halt at a call with invalid JSON that may be sent as written if no resume corrects it.
        self._last_bad_json: Halt | None = None

    @property
    def tokens(self) -> int:
        return self._reader.tokens + self._overrun_tokens if self._reader else 0

    def abort(self) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt:
            attempt.abort()

    async def run(self, emit: Emit) -> TurnResult:
        """Run the turn, and pass each step's events to `emit`. Raises TurnError, Refusal or PromptTooLong."""
        history, result = self.history, None
        try:
            result = await self._run(emit)
            if isinstance(self._attempt, Overrun):
                result = await self._read_past_stop(self._attempt, result, emit)
        except (TurnError, Refusal, PromptTooLong) as error:
            self._fail(error.fault if isinstance(error, TurnError) else Fault.REQUEST_REFUSED)
            raise
        except Exception as error:
            self._fail(Fault.INTERNAL_ERROR)
            logger.exception("A turn failed unexpectedly")
            raise TurnError.internal() from error
        finally:
            self.abort()
            generated = sum(len(step.tokens) for steps in history.attempts for step in steps)
            history.discarded_tokens = max(0, generated - (result.tokens if result else self.tokens))
        sound = Outcome.RESUMED if history.resumes else Outcome.RECOVERED if history.was_damaged else Outcome.CLEAN
        history.outcome = Outcome.TRUNCATED if result.truncated else sound
        return result

    async def _run(self, emit: Emit) -> TurnResult:
        options, plan = self.options, self._first_plan()
        ending = await self._read(plan, Delivery(AnswerSoFar(options.prefill if options.answer_format else "")), emit)
        while halt := ending.halt:
            ending = _without_bad_answer(ending, halt)
            decision = self._decide(halt, plan)
            if decision is Decision.GIVE_UP:
                if result := self._result_with_bad_json(ending, halt):
                    return result
                raise self._exhausted(halt)
            # Planning runs on a thread, because it encodes all the text that the turn has kept.
            plan = await asyncio.to_thread(resume.next_plan, halt, decision, plan, options, self.vocabulary)
            if plan.submission.max_tokens is not None and plan.submission.max_tokens <= 0:
                return self._cut_short(ending, halt)
            if not self._engine.fits(len(plan.submission.prefix)):
                return self._end_for_lack_of_room(ending, halt)
            try:
                ending = await self._read_again(plan, ending.delivery, emit)
            except PromptTooLong:  # the engine's own limit can be lower than its settings say
                return self._end_for_lack_of_room(ending, halt)
        return self._result(ending)

    async def _read_past_stop(self, overrun: Overrun, result: TurnResult, emit: Emit) -> TurnResult:
        """For `ignore_eos`: send the events that the finished turn held back, then all further output as reasoning."""
        events, steps = list(result.events), overrun.rest(self.vocabulary)
        emit(list(result.last_events))
        while True:
            try:
                step = await anext(steps, None)
            except Exception as error:
                _raise_engine_error(error)
            if step is None:
                break
            text, count = step
            self._overrun_tokens += count
            events += (new := [Text(Kind.REASONING, text)] if text else [])
            emit(list(new))
        return dataclasses.replace(
            result,
            events=events,
            last_events=(),
            truncated=result.truncated or (self._overrun_tokens > 0 and not result.calls),
            tokens=result.tokens + self._overrun_tokens,
            reasoning_tokens=result.reasoning_tokens + self._overrun_tokens,
        )

    def _first_plan(self) -> AttemptPlan:
        if self.options.reasoning_budget == 0 and self._engine.can_resubmit and not self.options.prefill:
            plan = resume.first_plan(self.options, self.vocabulary, skips_reasoning=True)
            if self._engine.fits(len(plan.submission.prefix)):
                return plan
        return resume.first_plan(self.options, self.vocabulary, skips_reasoning=False)

    async def _read_again(self, plan: AttemptPlan, delivery: Delivery, emit: Emit) -> Ending:
        """Read a resumed attempt.

        If it fails under our grammar for a call, try once more without the grammar. The client did not ask for that
        grammar, so a backend that cannot use it must not fail the turn.
        """
        sent = len(self._events)
        try:
            return await self._read(plan, delivery, emit)
        except (Refusal, TurnError):
            if plan.submission.arguments_schema is None or len(self._events) > sent:
                raise
        self.abort()
        self.history.faults.setdefault(Fault.GRAMMAR_FAILED, self.tokens)
        submission = dataclasses.replace(plan.submission, arguments_schema=None)
        return await self._read(dataclasses.replace(plan, submission=submission), delivery, emit)

    async def _read(self, plan: AttemptPlan, delivery: Delivery, emit: Emit) -> Ending:
        """Submit one engine request, and read it to its ending."""
        self.history.resumes = plan.resumes
        self._reader = reader = self._new_reader(plan, delivery)
        try:
            self._attempt = self._engine.submit(plan.submission)
        except Exception as error:
            _raise_engine_error(error)
        if self.options.ignore_eos:
            self._attempt = Overrun(self._attempt)
        steps, recorded = aiter(self._attempt), list[Step]()
        self.history.attempts.append(recorded)
        while not reader.ending:
            try:
                step = await anext(steps)
            except Exception as error:
                _raise_engine_error(error)
            recorded.append(step)
            events = await reader.read(step)
            self._events += events
            emit(events)
        if reader.ending.halt or not self.options.ignore_eos:
            self.abort()
        return reader.ending

    def _new_reader(self, plan: AttemptPlan, delivery: Delivery) -> Reader:
        options, engine, faults = self.options, self._engine, self.history.faults
        can_steer = functools.partial(_can_steer, engine, plan, options, self.vocabulary)
        if Fault.BUDGET_NOT_ENFORCED in faults:
            options = dataclasses.replace(options, reasoning_budget=None)
        return Reader(self.vocabulary, options, plan, delivery, self._checker, faults.setdefault, can_steer)

    def _decide(self, halt: Halt, last: AttemptPlan) -> Decision:
        options, had_bad_json = self.options, self._uncorrected_call(halt) is not None
        decision = resume.decide(halt, last, options, can_resubmit=self._engine.can_resubmit, had_bad_json=had_bad_json)
        if decision is not Decision.STEER:
            self._damage.append(halt)
        if halt.bad_call and options.resumes and options.passes_on_bad_json and not options.tools[halt.tool].strict:
            self._last_bad_json = halt
        return decision

    def _uncorrected_call(self, halt: Halt) -> Segment | None:
        """The last call with bad JSON, unless the model has made a good one since."""
        earlier = self._last_bad_json
        return earlier.bad_call if earlier and len(earlier.progress.calls) == len(resume.kept(halt).calls) else None

    def _result_with_bad_json(self, ending: Ending, halt: Halt) -> TurnResult | None:
        """A result that passes on a call's invalid JSON as written, since an agent can correct that itself.

        Returns None if there is no such call, or if an answer or a call is half sent.
        """
        is_half_sent = ending.delivery.answer.sent_json or resume.is_mid_stream(halt)
        if not (call := self._uncorrected_call(halt)) or is_half_sent:
            return None
        if self.options.answer_format:  # the held answer has not been checked against the format
            ending = _without_answer(ending)
        progress = resume.kept(halt)
        progress = dataclasses.replace(progress, segments=(*progress.segments, call))
        tokens = min(progress.tokens, self.options.max_tokens or progress.tokens)
        return self._result(dataclasses.replace(ending, progress=progress, tokens=tokens, truncated=False))

    def _end_for_lack_of_room(self, ending: Ending, halt: Halt) -> TurnResult:
        self.history.faults.setdefault(Fault.RESUME_TOO_LONG, self.tokens)
        return self._result_with_bad_json(ending, halt) or self._cut_short(ending, halt)

    def _cut_short(self, ending: Ending, halt: Halt) -> TurnResult:
        progress, tokens = resume.kept(halt), halt.progress.tokens
        return self._result(dataclasses.replace(ending, progress=progress, tokens=tokens, truncated=True))

    def _result(self, ending: Ending) -> TurnResult:
        progress, delivery = ending.progress, ending.delivery
        held: list[Event] = [Text(Kind.ANSWER, delivery.answer.held)] if delivery.answer.held else []
        opening_kind = Kind.PREAMBLE if progress.calls else Kind.REASONING
        held += [Text(opening_kind, segment.text) for segment in progress.segments if segment.held_pieces]
        held += progress.calls[delivery.calls :]
        return TurnResult(
            self._events + held, held, ending.truncated, ending.stop_string, ending.tokens, progress.reasoning_tokens
        )

    def _exhausted(self, last: Halt) -> TurnError:
        if resume.is_mid_stream(last):
            return TurnError(
                last.fault, "Part of the call was already sent. Send the request again.", retry_may_help=True
            )
        first, resumes = (self._damage or [last])[0], self.history.resumes
        unknown = [halt.detail for halt in self._damage if halt.fault in _TOOL_NAME_FAULTS and halt.detail]
        advice = [f"It asked for {name[:_MAX_NAME]!r}." for name in dict.fromkeys(unknown)]
        advice.append(f"Resuming did not help ({resumes} tried)." if resumes else "It was not resumed.")
        if self._engine.speculates and resume.is_broken_framing(first):
            advice.append("Change the request, or serve without speculation (--harmony-engine no-speculation).")
        else:
            advice.append("Change the request.")
        return TurnError(first.fault, " ".join(advice))

    def _fail(self, fault: Fault) -> None:
        self.history.faults.setdefault(fault, self.tokens)
        self.history.outcome = Outcome.UNRECOVERABLE


async def _can_steer(
    engine: Engine, last: AttemptPlan, options: TurnOptions, vocabulary: Vocabulary, halt: Halt
) -> bool:
    if not engine.can_resubmit:
        return False
    plan = await asyncio.to_thread(resume.next_plan, halt, Decision.STEER, last, options, vocabulary)
    has_tokens_left = plan.submission.max_tokens is None or plan.submission.max_tokens > 0
    return engine.fits(len(plan.submission.prefix)) and (has_tokens_left or not halt.doubt)


def _without_bad_answer(ending: Ending, halt: Halt) -> Ending:
    if resume.is_about_answer(halt) and not ending.delivery.answer.sent_json:
        return _without_answer(ending)
    if halt.fault is not Fault.INVALID_ANSWER:
        return ending
    if ending.delivery.answer.sent_json:
        raise TurnError(halt.fault, "Part of it was already sent. Without `stream`, such an answer is retried.")
    return _without_answer(ending)


def _without_answer(ending: Ending) -> Ending:
    return dataclasses.replace(ending, delivery=dataclasses.replace(ending.delivery, answer=AnswerSoFar()))


def _raise_engine_error(error: Exception) -> NoReturn:
    if isinstance(error, Refusal | PromptTooLong | TurnError):
        raise error
    ended_early = isinstance(error, StopAsyncIteration)
    cause = "It ended with no finish reason" if ended_early else f"{type(error).__name__}: {error}"
    logger.error("The engine failed a request. %s", cause)
    advice = f"{cause}. See the server's log, and try again."
    raise TurnError(Fault.ENGINE_ERROR, advice, retry_may_help=True) from error
