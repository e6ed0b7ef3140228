"""Reads the steps of one engine request into the events that the client may see."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..harmony.events import CallStart, Doubted, Halt, Kind, Noted, ParserEvent, Progress, Segment, Text
from ..harmony.faults import Fault
from ..harmony.parser import Parser
from ..harmony.tokens import Vocabulary
from .answer import AnswerFilter, AnswerSoFar
from .engine import Step
from .options import TurnOptions
from .repetition import CHECK_EVERY, RepetitionWatch, without_repeats
from .result import Event
from .resume import AttemptPlan, is_about_answer, is_confirmed, was_asked, without_answer
from .schemas import CannotJudge, SchemaChecker

_REASONING, _ANSWER, _CALL = Kind.REASONING, Kind.ANSWER, Kind.CALL  # looking a member up on its enum is slow


@dataclass(frozen=True)
class Delivery:
    """How much of the turn has been sent to the client."""

    answer: AnswerSoFar
    calls: int = 0
    is_mid_call: bool = False  # the client has the start of a call, but not yet its end


@dataclass(frozen=True)
class Ending:
    """How an engine request ended. The reader of the next request needs nothing else from this one's reader."""

    progress: Progress
    delivery: Delivery
    tokens: int
    halt: Halt | None  # None if the turn is over
    truncated: bool
    stop_string: str | None


class Reader:
    """Turns the steps of one engine request into events for the client.

    Call `read` with each step until `ending` is set. The ending falls on the same token however the tokens are grouped
    into steps. `note` is called with each fault and its position. `can_steer` is asked, at the reasoning budget and at
    a doubt, whether the turn could be submitted again from there.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        options: TurnOptions,
        plan: AttemptPlan,
        delivery: Delivery,
        checker: SchemaChecker,
        note: Callable[[Fault, int], object],
        can_steer: Callable[[Halt], Awaitable[bool]],
    ) -> None:
        self.ending: Ending | None = None
        self._vocabulary, self._options, self._checker = vocabulary, options, checker
        self._plan, self._note, self._can_steer = plan, note, can_steer
        self._parser = Parser(
            vocabulary,
            options.tools,
            plan.start,
            plan.header,
            reasoning_budget=options.reasoning_budget,
            hold_arguments=options.hold_arguments,
            trail=options.trail,
            json_answer=bool(options.answer_format),
            legacy=options.legacy,
        )
        self._budget = options.reasoning_budget
        self._watch = options.loop_limits and RepetitionWatch(options.loop_limits, plan.start.reasoning)
        self._answer = AnswerFilter(options, delivery.answer)
        self._calls_sent, self._is_mid_call = delivery.calls, delivery.is_mid_call
        self._halt: Halt | None = None

    @property
    def tokens(self) -> int:
        """The number of tokens in the turn so far."""
        return self._parser.position

    async def read(self, step: Step) -> list[Event]:
        tokens, finish = step
        if (events := self._skim(tokens)) is None:
            events = await self._read_each(tokens)
        if finish and not self._has_stopped():
            events += await self._pass_on(self._parser.finish(cut=finish == "length"))
            if not self._has_stopped():
                events += self._answer_events(self._answer.release())
        if finish or self._halt or self._answer.stop_string is not None:
            self.ending = await self._end()
        return events

    def _has_stopped(self) -> bool:
        return self._halt is not None or self._answer.stop_string is not None

    def _skim(self, tokens: Sequence[int]) -> list[Event] | None:
        """The fast path: take all the tokens at once. Returns None if they must be read one by one."""
        parser = self._parser
        kind = parser.streaming_as
        if kind is _REASONING:
            count = len(tokens)
            reaches_budget = self._budget is not None and parser.reasoning_tokens + count > self._budget
            if reaches_budget or parser.position % CHECK_EVERY + count >= CHECK_EVERY:
                return None
            if (text := parser.skim(tokens)) and self._watch:
                self._watch.pieces.append(text)
        elif kind is _ANSWER and self._answer.is_needed:
            if len(tokens) > 1 and self._answer.may_end_in(tokens, self._vocabulary):
                return None
            return None if (text := parser.skim(tokens)) is None else self._filtered(text)
        else:
            text = parser.skim(tokens)
        if text is None:
            return None
        return [Text(kind, text)] if text and kind and (kind is not _CALL or self._is_mid_call) else []

    async def _read_each(self, tokens: Sequence[int]) -> list[Event]:
        parser = self._parser
        events: list[Event] = []
        for token in tokens:
            if (
                self._budget is not None
                and parser.reasoning_tokens >= self._budget
                and parser.counts_as_reasoning(token)
            ):
                events += await self._pass_on(parser.release_bangs())
                await self._reach_budget()
                if self._halt:
                    break
            skimmed = self._skim((token,))
            events += await self._pass_on(parser.read(token)) if skimmed is None else skimmed
            if not parser.position % CHECK_EVERY and parser.is_reasoning:
                self._look_for_loop()
            if self._has_stopped():
                break
        return events

    async def _pass_on(self, parsed: list[ParserEvent]) -> list[Event]:
        events: list[Event] = []
        for event in parsed:
            if self._answer.stop_string is not None:
                break
            if isinstance(event, Text):
                events += self._text(event)
            elif isinstance(event, Noted):
                self._note(event.fault, event.position)
            elif isinstance(event, Halt):
                self._stop_at(event)
            elif isinstance(event, Doubted):
                if not self._halt and await self._halts_at_doubt(event.halt):
                    break
            elif isinstance(event, Segment):
                await self._check_call(event)
            elif isinstance(event, CallStart) and self._options.streamed:
                events += [*self._unsent_calls(), event]
                self._is_mid_call = True
        return events

    def _text(self, event: Text) -> list[Event]:
        if event.kind is _CALL:
            return [event] if self._is_mid_call else []
        # No API can leave a call open while it sends other text. The streamed call has ended, so send it first.
        events = self._unsent_calls() if self._is_mid_call else []
        if event.kind is _ANSWER and self._answer.is_needed:
            return events + self._filtered(event.text)
        if event.kind is _REASONING and self._watch:
            self._watch.pieces.append(event.text)
        if event.kind is Kind.PREAMBLE:
            events += self._answer_events(self._answer.release())
        return [*events, event]

    def _unsent_calls(self) -> list[Event]:
        calls = self._parser.progress.calls
        unsent = calls[self._calls_sent :]
        self._calls_sent, self._is_mid_call = len(calls), False
        return list(unsent)

    def _filtered(self, text: str) -> list[Event]:
        # An answer that the parser held to its end can be checked whole before any of it is sent.
        is_live = self._options.streamed and self._parser.streaming_as is not None
        return self._answer_events(self._answer.filter(text, is_live=is_live))

    def _answer_events(self, text: str) -> list[Event]:
        if self._answer.is_junk:
            self._stop_at(self._halt_here(Fault.INVALID_ANSWER))
        return [Text(_ANSWER, text)] if text else []

    # Reasons to halt that the parser cannot see

    async def _halts_at_doubt(self, halt: Halt) -> bool:
        """Halt at a doubt so that the model writes that part again, and return whether the reader halted.

        It reads on if the model has written the same thing before, or cannot be asked again.
        """
        if is_confirmed(halt, self._plan):
            return False
        if is_about_answer(halt) and not self._answer.so_far().sent_json:
            halt = replace(halt, progress=without_answer(halt.progress))
        if halt.may_have_sent_damage or was_asked(halt, self._plan) or await self._can_steer(halt):
            self._stop_at(halt)
        return self._halt is not None

    async def _reach_budget(self) -> None:
        halt = self._halt_here(Fault.BUDGET_REACHED)
        if await self._can_steer(halt):
            self._stop_at(halt)
        else:
            self._note(Fault.BUDGET_NOT_ENFORCED, self.tokens)
            self._budget = None

    def _look_for_loop(self) -> None:
        if self._watch and not self._halt and (excess := self._watch.repeated_characters()):
            self._stop_at(Halt(Fault.REASONING_LOOP, self.tokens, without_repeats(self._parser.progress, excess)))

    async def _check_call(self, segment: Segment) -> None:
        tool = self._options.tools[segment.tool]
        if segment.kind is _CALL and tool.strict and (problem := await self._violation(tool.parameters, segment.text)):
            self._stop_at(self._halt_here(Fault.ARGUMENTS_BREAK_SCHEMA, tool=tool.name, detail=problem))

    async def _check_answer(self) -> None:
        wanted, parser = self._options.answer_format, self._parser
        if not wanted or self._has_stopped() or parser.truncated or not parser.progress.has(_ANSWER):
            return
        if (text := self._answer.as_json()) is None:
            self._stop_at(self._halt_here(Fault.INVALID_ANSWER))
        elif wanted.strict and (problem := await self._violation(wanted.schema, text)):
            self._stop_at(self._halt_here(Fault.INVALID_ANSWER, detail=problem))

    async def _violation(self, schema: Mapping[str, Any], text: str) -> str | None:
        try:
            return await self._checker.violation(schema, text)
        except CannotJudge:  # a check that failed to run is not the model's fault
            self._note(Fault.SCHEMA_CHECK_FAILED, self.tokens)
            return None

    def _halt_here(self, fault: Fault, *, tool: str = "", detail: str = "") -> Halt:
        return Halt(fault, self.tokens, self._parser.progress, tool, detail=detail)

    def _stop_at(self, halt: Halt) -> None:
        self._note(halt.fault, halt.position)
        self._halt = self._halt or halt

    async def _end(self) -> Ending:
        progress = self._parser.progress
        if self._halt and self._halt.fault is Fault.BUDGET_REACHED and progress.has(_ANSWER, _CALL):
            self._halt = None  # the model has responded already, so only further reasoning is cut
        await self._check_answer()
        delivery = Delivery(self._answer.so_far(), self._calls_sent, self._is_mid_call)
        return Ending(progress, delivery, self.tokens, self._halt, self._parser.truncated, self._answer.stop_string)
