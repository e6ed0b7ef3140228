"""Turns an engine's steps into the events that the client may see."""

import collections
from collections.abc import Sequence

from ..harmony.events import CallStart, Halt, Kind, Noted, ParserEvent, Progress, Segment
from ..harmony.faults import Fault
from ..harmony.parser import Parser
from ..harmony.render import Parts
from ..harmony.tokens import Vocabulary
from .answer import JsonGate, StopStrings
from .engine import Step
from .options import TurnOptions
from .repetition import CHECK_EVERY, RepetitionWatch, without_repeats
from .result import Event

_REASONING, _ANSWER, _CALL = Kind.REASONING, Kind.ANSWER, Kind.CALL  # looking a member up on its enum is slow


class Reader:
    """A parser for each attempt, and the options that act on text. It halts at the same token in any batching.

    It pauses, with the rest of its step unread, while there is a `halt` or an `unchecked` call.
    """

    parser: Parser

    def __init__(self, vocabulary: Vocabulary, options: TurnOptions) -> None:
        self.faults: dict[Fault, int] = {}  # each with the position at which it was first seen
        self.halt: Halt | None = None
        self.unchecked: Segment | None = None  # a strict tool's call
        self.stop_string: str | None = None
        self.is_mid_call = False  # the client has the start of a call, and not yet its end
        self.gate: JsonGate | None = None
        self._vocabulary, self._options = vocabulary, options
        self._budget = options.reasoning_budget
        self._stops: StopStrings | None = None
        self._watch = RepetitionWatch(options.loop_limits) if options.loop_limits else None
        self._unread: collections.deque[int] = collections.deque()
        self._finish: str | None = None
        self._calls_sent = 0
        self.forget_answer()

    def begin(self, start: Progress, header: Parts, *, hold_arguments: int | None) -> None:
        self.halt = self.unchecked = self._finish = None
        self._unread.clear()
        self.parser = Parser(
            self._vocabulary,
            self._options.tools,
            start,
            header,
            reasoning_budget=self._budget,
            hold_arguments=hold_arguments,
            preambles=not self._options.answer_format,
        )

    def forget_answer(self) -> None:
        options = self._options
        self.gate = JsonGate(options.answer_format, options.prefill) if options.answer_format else None
        self._stops = StopStrings(options.stop, include=options.include_stop) if options.stop else None

    def feed(self, step: Step) -> list[Event]:
        tokens, self._finish = step
        if not self._finish and (events := self._skim(tokens)) is not None:
            return events
        self._unread += tokens
        return self.read_on()

    def read_on(self) -> list[Event]:
        parser = self.parser
        events: list[Event] = []
        while not (self.halt or self.unchecked or self.stop_string is not None):
            if self._unread:
                token = self._unread.popleft()
                skimmed = self._skim((token,))
                events += self._pass_on(parser.read(token)) if skimmed is None else skimmed
                if not parser.position % CHECK_EVERY and parser.is_reasoning:
                    self._look_for_loop()
            elif self._finish:
                is_cut, self._finish = self._finish == "length", None
                events += self._pass_on(parser.finish(cut=is_cut))
                if self._stops and not self.halt and self.stop_string is None:
                    events += self._gated(self._stops.flush())
            else:
                break
        return events

    def lift_budget(self) -> list[Event]:
        self.halt = self._budget = None
        del self.faults[Fault.BUDGET_REACHED]
        self.note(Fault.BUDGET_NOT_ENFORCED)
        return self._pass_on(self.parser.lift_budget())

    def note(self, fault: Fault) -> None:
        self.faults.setdefault(fault, self.parser.position)

    def halt_for(self, fault: Fault, progress: Progress | None = None, *, tool: str = "", detail: str = "") -> None:
        self.note(fault)
        self.halt = Halt(fault, self.parser.position, progress or self.parser.progress, tool, detail=detail)

    def last_events(self, progress: Progress) -> list[Event]:
        """What was still held, now that the turn has ended well."""
        text = holder.flush() if (holder := self.gate or self._stops) else ""
        return [(_ANSWER, text), *self._unsent_calls(progress)] if text else self._unsent_calls(progress)

    def _skim(self, tokens: Sequence[int]) -> list[Event] | None:
        """Takes the tokens at once, unless one of them could change what becomes of the next."""
        parser = self.parser
        kind = parser.streaming_as
        if kind is _REASONING:
            if parser.position % CHECK_EVERY + len(tokens) >= CHECK_EVERY or (text := parser.skim(tokens)) is None:
                return None
            if self._watch:
                self._watch.pieces.append(text)
        elif kind is _ANSWER and (self._stops or self.gate):
            if (len(tokens) > 1 and self._may_end_answer(tokens)) or (text := parser.skim(tokens)) is None:
                return None
            return self._filtered(text)
        elif (text := parser.skim(tokens)) is None:
            return None
        return [(kind, text)] if text and kind and (kind is not _CALL or self.is_mid_call) else []

    def _may_end_answer(self, tokens: Sequence[int]) -> bool:
        if self.gate and self.gate.is_undecided:
            return True
        seen = self._vocabulary.seen
        return self._stops is not None and self._stops.may_end_in(b"".join([seen.get(t, b"") for t in tokens]))

    def _pass_on(self, parsed: list[ParserEvent]) -> list[Event]:
        events: list[Event] = []
        for event in parsed:
            if self.stop_string is not None:
                break
            if isinstance(event, tuple):
                events += self._text(*event)
            elif isinstance(event, Noted | Halt):
                self.faults.setdefault(event.fault, event.position)
                self.halt = event if isinstance(event, Halt) else self.halt
            elif isinstance(event, CallStart):
                if self._options.streamed:
                    events += [*self._unsent_calls(self.parser.progress), event]
                    self.is_mid_call = True
            elif event.kind is _CALL and self._options.tools[event.tool].strict:
                self.unchecked = event
        return events

    def _text(self, kind: Kind, text: str) -> list[Event]:
        if kind is _CALL:
            return [(kind, text)] if self.is_mid_call else []
        # No dialect can leave a call open round other text, and this one has closed soundly.
        events = self._unsent_calls(self.parser.progress) if self.is_mid_call else []
        if kind is _ANSWER:
            return events + self._filtered(text)
        if kind is _REASONING and self._watch:
            self._watch.pieces.append(text)
        if kind is Kind.PREAMBLE and self._stops:
            events += self._gated(self._stops.flush())
        return [*events, (kind, text)]

    def _unsent_calls(self, progress: Progress) -> list[Event]:
        calls = progress.calls
        unsent, self._calls_sent, self.is_mid_call = calls[self._calls_sent :], len(calls), False
        return list(unsent)

    def _filtered(self, text: str) -> list[Event]:
        if self._stops:
            text, self.stop_string = self._stops.filter(text)
        return self._gated(text)

    def _gated(self, text: str) -> list[Event]:
        if self.gate and text:
            # An answer that was held to its end can be checked whole before any of it goes.
            text = self.gate.filter(text, may_open=self._options.streamed and self.parser.streaming_as is not None)
            if self.gate.is_junk and not self.halt:
                self.halt_for(Fault.INVALID_ANSWER)
        return [(_ANSWER, text)] if text else []

    def _look_for_loop(self) -> None:
        if self._watch and not self.halt and (excess := self._watch.repeated_characters()):
            self._watch.pieces.clear()
            self.halt_for(Fault.REASONING_LOOP, without_repeats(self.parser.progress, excess))
