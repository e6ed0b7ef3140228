"""Turns an engine's tokens into the text that the client may see."""

from collections.abc import Sequence

from ..harmony.decoder import UNLIMITED, Decoder
from ..harmony.faults import Fault
from ..harmony.tokens import Vocabulary
from ..harmony.transcript import Kind, Text
from .answer import JsonGate, StopStrings
from .repetition import CHECK_EVERY, RepetitionWatch
from .rules import Rules


class Reader:
    """The decoder, plus the rules that act on text. It halts at the same token however the tokens are batched."""

    def __init__(self, vocabulary: Vocabulary, rules: Rules) -> None:
        budget = UNLIMITED if rules.reasoning_budget is None else rules.reasoning_budget
        self.decoder = Decoder(vocabulary, rules.offer, reasoning_budget=budget, preambles=not rules.answer_format)
        self.repeated_characters = 0
        self.gate: JsonGate | None = None
        self._rules = rules
        self._stops = StopStrings(rules.stop, include=rules.include_stop) if rules.stop else None
        self._filters_answer = bool(rules.stop or rules.answer_format)
        self._watch = RepetitionWatch()
        self.forget_answer()

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched if self._stops else None

    @property
    def halted(self) -> bool:
        return self.decoder.damage is not None or (self._filters_answer and self.stop_string is not None)

    def feed(self, tokens: Sequence[int]) -> list[Text]:
        decoder = self.decoder
        if not self._filters_answer and len(tokens) < CHECK_EVERY - decoder.position % CHECK_EVERY:
            return self._pass_on(decoder.feed(tokens))
        texts, start = [], 0
        while start < len(tokens) and not self.halted:
            size = 1 if self._filters_answer else CHECK_EVERY - decoder.position % CHECK_EVERY
            texts += self._pass_on(decoder.feed(tokens[start : start + size]))
            start += size
            if not decoder.position % CHECK_EVERY and not self.halted:
                self._look_for_loop()
        return texts

    def finish(self, *, cut: bool) -> list[Text]:
        texts = [] if self.halted else self._pass_on(self.decoder.finish(cut=cut))
        if self._stops and not self.halted:
            texts += self._gated(self._stops.flush())
        return texts

    def release_answer(self) -> list[Text]:
        """What the JSON gate still holds, once the answer has been accepted."""
        text = self.gate.flush() if self.gate else ""
        return [(Kind.ANSWER, text)] if text else []

    def forget_answer(self) -> None:
        if self._rules.answer_format:
            self.gate = JsonGate(self._rules.answer_format)
        if self._stops:
            self._stops.flush()
            self._stops.matched = None

    def _pass_on(self, texts: list[Text]) -> list[Text]:
        for kind, text in texts:
            if kind is Kind.REASONING:
                self._watch.pieces.append(text)
        if not self._filters_answer:
            return texts
        passed = []
        for kind, text in texts:
            if self.stop_string is not None:
                break
            if kind is Kind.ANSWER:
                passed += self._gated(self._stops.filter(text) if self._stops else text)
                continue
            if self._stops and kind is Kind.PREAMBLE:
                passed += self._gated(self._stops.flush())
            passed.append((kind, text))
        return passed

    def _gated(self, text: str) -> list[Text]:
        if self.gate and text:
            # An answer that was held to its end can be checked whole before any of it goes.
            text = self.gate.filter(text, may_open=self._rules.streamed and self.decoder.is_streaming)
            if self.gate.is_junk:
                self.decoder.note(Fault.INVALID_ANSWER)
        return [(Kind.ANSWER, text)] if text else []

    def _look_for_loop(self) -> None:
        if self.decoder.is_reasoning and (repeated := self._watch.repeated_characters()):
            self.repeated_characters, self._watch = repeated, RepetitionWatch()
            self.decoder.note(Fault.REASONING_LOOP)
