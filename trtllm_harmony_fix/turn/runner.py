"""Runs a turn to its end: submit, read, and resume when the reader halts."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from ..harmony.decoder import UNLIMITED
from ..harmony.faults import Fault
from ..harmony.tokens import Vocabulary
from ..harmony.transcript import Passage, Text
from . import schemas
from .engine import Attempt, Engine, Step, Submission
from .reader import Reader
from .result import Outcome, Result, TurnError
from .rules import Rules
from .steering import BUDGET_STEERS, Steering

logger = logging.getLogger(__name__)
Emit = Callable[[list[Text]], None]


@dataclass
class _Halt:
    fault: Fault
    detail: str = ""  # from a schema check; it may quote the model
    good_calls: int | None = None


@dataclass
class History:
    """What happened in a turn, for the ledger and for captures."""

    outcome: Outcome | None = None
    faults: dict[Fault, int] = field(default_factory=dict)
    attempts: list[list[Step]] = field(default_factory=list)
    resumes: int = 0
    discarded_tokens: int = 0

    @property
    def was_damaged(self) -> bool:
        return any(not fault.is_steering for fault in self.faults)


class Turn:
    """`start` submits the turn, and lets the engine's refusal through. `run` ends in a Result or a TurnError."""

    def __init__(self, engine: Engine, vocabulary: Vocabulary, rules: Rules, resumes: int) -> None:
        self.rules, self.vocabulary = rules, vocabulary
        self._engine, self._max_resumes = engine, resumes
        self._reader = Reader(vocabulary, rules)
        self._decoder = self._reader.decoder
        self._steering = Steering(vocabulary, rules, self._reader)
        self.history = History(faults=self._decoder.faults)
        self._attempt: Attempt | None = None
        self._texts: list[Text] = []
        self._first_damage: Fault | None = None
        self._bad_call: Passage | None = None
        self._has_forced_call = False

    @property
    def tokens(self) -> int:
        return self._decoder.position

    def start(self) -> None:
        skip_reasoning = self.rules.reasoning_budget == 0 and self._can_cut_reasoning()
        self._submit(self._steering.first(skip_reasoning=skip_reasoning))

    def abort(self) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt:
            attempt.abort()

    async def run(self, emit: Emit) -> Result:
        """`emit` is called after every step, with whatever text it gave."""
        try:
            result = await self._run(emit)
        except asyncio.CancelledError:
            self.history.outcome = Outcome.DISCONNECTED
            raise
        except TurnError as error:
            self._fail(error.fault)
            raise
        except Exception as error:
            self._fail(Fault.INTERNAL_ERROR)
            logger.exception("A turn failed unexpectedly")
            raise TurnError.internal() from error
        finally:
            self.abort()
        repaired = self.history.was_damaged
        sound = Outcome.RESUMED if self.history.resumes else Outcome.RECOVERED if repaired else Outcome.CLEAN
        self.history.outcome = Outcome.TRUNCATED if result.truncated else sound
        return result

    async def _run(self, emit: Emit) -> Result:
        def send(texts: list[Text]) -> None:
            self._texts += texts
            emit(texts)

        while True:
            await self._read_attempt(send)
            halt = await self._find_halt()
            if not halt or not self._go_on(halt):
                break
        send(self._reader.release_answer())
        transcript = self._decoder.transcript
        return Result(
            texts=self._texts,
            calls=transcript.calls,
            passages=transcript.passages,
            truncated=self._decoder.truncated,
            stop_string=self._reader.stop_string,
            tokens=self.tokens,
            reasoning_tokens=self._decoder.reasoning_tokens,
        )

    async def _read_attempt(self, send: Emit) -> None:
        assert self._attempt, "start() comes first"
        reader, decoder, steps = self._reader, self._decoder, aiter(self._attempt)
        recorded, received = self.history.attempts[-1], self.tokens
        while True:
            try:
                step = await anext(steps)
            except Exception as error:
                raise _engine_error(error) from error
            recorded.append(step)
            received += len(step.tokens)
            texts = reader.feed(step.tokens)
            if decoder.damage is Fault.BUDGET_REACHED and not self._can_cut_reasoning():
                self._lift_budget()
                texts += reader.feed(step.tokens[self.tokens - received :])
            if step.finish:
                texts += reader.finish(cut=step.finish == "length")
            send(texts)
            if step.finish or reader.halted:
                self.history.discarded_tokens += received - self.tokens
                return self.abort()

    async def _find_halt(self) -> _Halt | None:
        decoder, gate, answer_format = self._decoder, self._reader.gate, self.rules.answer_format
        for index, call in enumerate(decoder.transcript.calls):
            tool = self.rules.offer[call.name]
            if tool.strict and (problem := await schemas.violation(tool.parameters, call.arguments)):
                decoder.note(Fault.ARGUMENTS_BREAK_SCHEMA)
                decoder.damaged_tool = call.name
                return _Halt(Fault.ARGUMENTS_BREAK_SCHEMA, problem, good_calls=index)
        has_responded = decoder.transcript.answered or decoder.transcript.called
        if decoder.damage and not (decoder.damage is Fault.BUDGET_REACHED and has_responded):
            return _Halt(decoder.damage)
        finished = decoder.transcript.answered and not decoder.truncated and self._reader.stop_string is None
        if gate and answer_format and finished:
            problem = None if gate.is_json else ""
            if gate.is_json and answer_format.strict:
                problem = await schemas.violation(answer_format.schema, gate.text)
            if problem is not None:
                decoder.note(Fault.INVALID_ANSWER)
                return _Halt(Fault.INVALID_ANSWER, problem)
        return None

    def _go_on(self, halt: _Halt) -> bool:
        """Submit the next attempt. False means that the turn ends here, with what it has."""
        decoder, fault = self._decoder, halt.fault
        if not self._is_steering(fault):
            self._first_damage = self._first_damage or fault
            if decoder.bad_call and not self.rules.offer[decoder.bad_call.tool].strict and self._max_resumes:
                had_its_resume, self._bad_call = self._bad_call is not None, decoder.bad_call
                if had_its_resume:
                    return self._give_up(halt, self._exhausted(fault))
            if fault is Fault.INVALID_ANSWER and self._reader.gate and self._reader.gate.has_sent:
                raise TurnError(fault, "Part of it was already streamed. Without `stream`, such an answer is retried.")
            if self.history.resumes >= self._max_resumes or not self._engine.can_resubmit:
                return self._give_up(halt, self._exhausted(self._first_damage))
            self.history.resumes += 1
        before = self.tokens
        submission = self._steering.after(fault, detail=halt.detail, good_calls=halt.good_calls)
        self.history.discarded_tokens += before - self.tokens
        if submission.max_tokens is not None and submission.max_tokens <= 0:
            decoder.truncated = True
            return False
        if setting := self._engine.limit_exceeded_by(len(submission.prefix)):
            advice = f"The fault was {fault.code}. Raise {setting}, or shorten the prompt."
            return self._give_up(_Halt(Fault.RESUME_TOO_LONG), TurnError(Fault.RESUME_TOO_LONG, advice))
        try:
            self._submit(submission)
        except Exception as error:
            raise _engine_error(error) from error
        return True

    def _is_steering(self, fault: Fault) -> bool:
        """Steering uses up no resumes, but a model that resists it counts as damaged."""
        if fault is Fault.CALL_REQUIRED and not self._has_forced_call and self._engine.can_resubmit:
            self._has_forced_call = True
            return True
        return fault is Fault.BUDGET_REACHED and self._steering.budget_steers < BUDGET_STEERS

    def _give_up(self, halt: _Halt, error: TurnError) -> bool:
        """Fail, unless there is bad JSON to pass on as written: an agent can correct that itself."""
        gate = self._reader.gate
        if not self._bad_call or (gate and gate.has_sent):
            raise error
        before = self.tokens
        self._steering.drop_damage(halt.fault, halt.good_calls)
        if gate:  # what it holds has not been checked
            self._steering.drop_damage(Fault.INVALID_ANSWER, None)
        self._decoder.keep_as_written(self._bad_call)
        self.history.discarded_tokens += before - self.tokens
        return False

    def _exhausted(self, fault: Fault) -> TurnError:
        tried = (
            f"Resuming did not help ({self.history.resumes} tried)." if self.history.resumes else "It was not resumed."
        )
        advice = "Change the request, or serve without speculation (--harmony-engine no-speculation)."
        return TurnError(fault, f"{tried} {advice}")

    def _can_cut_reasoning(self) -> bool:
        engine = self._engine
        return engine.can_resubmit and not engine.limit_exceeded_by(self._steering.length_after_budget())

    def _lift_budget(self) -> None:
        decoder = self._decoder
        decoder.damage, decoder.reasoning_budget = None, UNLIMITED
        del decoder.faults[Fault.BUDGET_REACHED]
        decoder.note(Fault.BUDGET_NOT_ENFORCED)

    def _submit(self, submission: Submission) -> None:
        self._attempt = self._engine.submit(submission)
        self.history.attempts.append([])

    def _fail(self, fault: Fault) -> None:
        self._decoder.note(fault)
        self.history.outcome = Outcome.UNRECOVERABLE


def _engine_error(error: Exception) -> TurnError:
    cause = (
        "It ended with no finish reason"
        if isinstance(error, StopAsyncIteration)
        else f"{type(error).__name__}: {error}"
    )
    logger.error("The engine failed a request. %s", cause)
    return TurnError(Fault.ENGINE_ERROR, f"{cause}. See the server's log, and try again.", retry_may_help=True)
