"""Runs a turn to its end: submit, read, and resume when the reader halts."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..harmony.events import Halt, Kind, Progress, Segment
from ..harmony.faults import Fault
from ..harmony.tokens import Vocabulary
from . import resume
from .engine import Attempt, Engine, PromptTooLong, Refusal, Step
from .options import TurnOptions
from .reader import Reader
from .result import Event, Outcome, Result, TurnError
from .resume import Action, Plan
from .schemas import CannotJudge, SchemaChecker

logger = logging.getLogger(__name__)
Emit = Callable[[list[Event]], None]


@dataclass
class History:
    """What happened in a turn, for metrics and captures."""

    outcome: Outcome | None = None
    faults: dict[Fault, int] = field(default_factory=dict)
    attempts: list[list[Step]] = field(default_factory=list)
    resumes: int = 0
    discarded_tokens: int = 0

    @property
    def was_damaged(self) -> bool:
        return any(fault.is_damage for fault in self.faults)


class Turn:
    """`start` submits the turn. `run` ends in a Result, a TurnError, or the engine's Refusal or PromptTooLong."""

    _plan: Plan

    def __init__(self, engine: Engine, vocabulary: Vocabulary, options: TurnOptions, checker: SchemaChecker) -> None:
        self.options, self.vocabulary = options, vocabulary
        self._engine, self._checker = engine, checker
        self._reader = Reader(vocabulary, options)
        self.history = History(faults=self._reader.faults)
        self._attempt: Attempt | None = None
        self._events: list[Event] = []
        self._halts: list[Halt] = []
        self._first_damage: Halt | None = None
        self._with_bad_json: Halt | None = None

    @property
    def tokens(self) -> int:
        return self._reader.parser.position

    def start(self) -> None:
        options, engine = self.options, self._engine
        skips = options.reasoning_budget == 0 and engine.can_resubmit and not options.prefill
        plan = resume.first_plan(options, self.vocabulary, skips_reasoning=skips)
        if skips and not engine.fits(len(plan.submission.prefix)):
            plan = resume.first_plan(options, self.vocabulary, skips_reasoning=False)
        self._submit(plan)

    def abort(self) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt:
            attempt.abort()

    async def run(self, emit: Emit) -> Result:
        """`emit` is called after every step, with whatever events it gave."""
        history, result = self.history, None
        try:
            result = await self._run(emit)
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

    async def _run(self, emit: Emit) -> Result:
        reader = self._reader
        while True:
            try:
                await self._read_attempt(emit)
                self.abort()
                await self._check_answer()
                if not reader.halt or self._ends_anyway(reader.halt):
                    return self._result(reader.parser.progress, self.tokens, truncated=reader.parser.truncated)
                if result := await self._go_on(reader.halt):
                    return result
            except PromptTooLong:  # the engine's own limit can be lower than its settings say
                if not self._halts:
                    raise
                return self._end_for_lack_of_room(self._halts[-1])

    async def _read_attempt(self, emit: Emit) -> None:
        assert self._attempt, "start() comes first"
        reader, steps, recorded = self._reader, aiter(self._attempt), self.history.attempts[-1]
        while True:
            try:
                step = await anext(steps)
            except (Refusal, PromptTooLong):
                raise
            except Exception as error:
                raise _engine_error(error) from error
            recorded.append(step)
            events = reader.feed(step)
            while (reader.halt or reader.unchecked) and (more := await self._end_pause()) is not None:
                events += more + reader.read_on()
            self._events += events
            emit(events)
            if step.finish or reader.halt or reader.stop_string is not None:
                return

    async def _end_pause(self) -> list[Event] | None:
        """None if the reader must stay where it is."""
        reader = self._reader
        if call := reader.unchecked:
            reader.unchecked = None
            if problem := await self._violation(self.options.tools[call.tool].parameters, call.text):
                reader.halt_for(Fault.ARGUMENTS_BREAK_SCHEMA, tool=call.tool, detail=problem)
            return []
        if reader.halt and reader.halt.fault is Fault.BUDGET_REACHED:
            cut = await self._next_plan(reader.halt, Action.STEER) if self._engine.can_resubmit else None
            if not (cut and self._engine.fits(len(cut.submission.prefix))):
                return reader.lift_budget()
        return None

    @staticmethod
    def _ends_anyway(halt: Halt) -> bool:
        return halt.fault is Fault.BUDGET_REACHED and halt.progress.has(Kind.ANSWER, Kind.CALL)

    async def _check_answer(self) -> None:
        reader, wanted = self._reader, self.options.answer_format
        if not (wanted and reader.gate) or (reader.halt and not self._ends_anyway(reader.halt)):
            return
        if reader.parser.truncated or reader.stop_string is not None or not reader.parser.progress.has(Kind.ANSWER):
            return
        if not reader.gate.is_json:
            reader.halt_for(Fault.INVALID_ANSWER)
        elif wanted.strict and (problem := await self._violation(wanted.schema, reader.gate.text)):
            reader.halt_for(Fault.INVALID_ANSWER, detail=problem)

    async def _violation(self, schema: Mapping[str, Any], text: str) -> str | None:
        try:
            return await self._checker.violation(schema, text)
        except CannotJudge:  # which is not the model's fault
            self._reader.note(Fault.SCHEMA_CHECK_FAILED)
            return None

    async def _go_on(self, halt: Halt) -> Result | None:
        """Submit the next attempt, or else end the turn with what it has."""
        options, reader = self.options, self._reader
        self._halts.append(halt)
        action = resume.decide(
            halt, self._plan, options, can_resubmit=self._engine.can_resubmit, had_bad_call=bool(self._bad_call(halt))
        )
        if action is not Action.STEER:
            self._first_damage = self._first_damage or halt
        if halt.bad_call and options.resumes and options.passes_on_bad_json and not options.tools[halt.tool].strict:
            self._with_bad_json = halt
        if halt.fault is Fault.INVALID_ANSWER:
            if reader.gate and reader.gate.has_sent:
                raise TurnError(halt.fault, "Part of it was already sent. Without `stream`, such an answer is retried.")
            reader.forget_answer()
        if action is Action.GIVE_UP:
            if result := self._with_bad_call(halt):
                return result
            raise self._exhausted(self._first_damage or halt)
        plan = await self._next_plan(halt, action)
        if plan.submission.max_tokens is not None and plan.submission.max_tokens <= 0:
            return self._cut_short(halt)
        if not self._engine.fits(len(plan.submission.prefix)):
            return self._end_for_lack_of_room(halt)
        self._submit(plan)
        return None

    async def _next_plan(self, halt: Halt, action: Action) -> Plan:
        """On a thread, since it encodes all that the turn has kept."""
        return await asyncio.to_thread(resume.next_plan, halt, action, self._plan, self.options, self.vocabulary)

    def _submit(self, plan: Plan) -> None:
        options = self.options
        self._plan, self.history.resumes = plan, plan.resumes
        # On its last try, a long call that nobody has seen is read to its end, so that it can go out as written.
        may_resume = self._engine.can_resubmit and plan.resumes < options.resumes
        hold = options.hold_arguments if options.streamed or may_resume else None
        self._reader.begin(plan.start, plan.header, hold_arguments=hold)
        try:
            self._attempt = self._engine.submit(plan.submission)
        except (Refusal, PromptTooLong):
            raise
        except Exception as error:
            raise _engine_error(error) from error
        self.history.attempts.append([])

    def _bad_call(self, halt: Halt) -> Segment | None:
        """The last call with bad JSON, unless the model has made a good one since."""
        earlier = self._with_bad_json
        return earlier.bad_call if earlier and len(earlier.progress.calls) == len(resume.kept(halt).calls) else None

    def _with_bad_call(self, halt: Halt) -> Result | None:
        """Pass bad JSON on as written, where nothing else is half sent: an agent can correct that itself."""
        reader = self._reader
        is_half_sent = (reader.gate and reader.gate.has_sent) or (reader.is_mid_call and halt.progress.opened)
        if not (bad_call := self._bad_call(halt)) or is_half_sent:
            return None
        progress = resume.kept(halt)
        if reader.gate:  # what it holds has not been checked
            reader.forget_answer()
        progress = dataclasses.replace(progress, segments=(*progress.segments, bad_call))
        return self._result(progress, min(progress.tokens, self.options.max_tokens or progress.tokens))

    def _end_for_lack_of_room(self, halt: Halt) -> Result:
        self._reader.note(Fault.RESUME_TOO_LONG)
        return self._with_bad_call(halt) or self._cut_short(halt)

    def _cut_short(self, halt: Halt) -> Result:
        return self._result(resume.kept(halt), halt.progress.tokens, truncated=True)

    def _result(self, progress: Progress, tokens: int, *, truncated: bool = False) -> Result:
        last = self._reader.last_events(progress)
        stop_string = self._reader.stop_string
        return Result([*self._events, *last], last, truncated, stop_string, tokens, progress.reasoning_tokens)

    def _exhausted(self, halt: Halt) -> TurnError:
        resumes = self.history.resumes
        tried = f"Resuming did not help ({resumes} tried)." if resumes else "It was not resumed."
        if self._engine.speculates and resume.is_broken_framing(halt):
            tried += " Change the request, or serve without speculation (--harmony-engine no-speculation)."
        else:
            tried += " Change the request."
        return TurnError(halt.fault, tried)

    def _fail(self, fault: Fault) -> None:
        self._reader.note(fault)
        self.history.outcome = Outcome.UNRECOVERABLE


def _engine_error(error: Exception) -> TurnError:
    ended_early = isinstance(error, StopAsyncIteration)
    cause = "It ended with no finish reason" if ended_early else f"{type(error).__name__}: {error}"
    logger.error("The engine failed a request. %s", cause)
    return TurnError(Fault.ENGINE_ERROR, f"{cause}. See the server's log, and try again.", retry_may_help=True)
