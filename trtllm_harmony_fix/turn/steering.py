"""Decides how a halted turn goes on: what to keep, what to tell the model, and how the next message begins."""

from ..harmony import render
from ..harmony.faults import Fault
from ..harmony.render import HEADERS, Parts
from ..harmony.tokens import Vocabulary
from ..harmony.transcript import Kind, Passage
from .engine import Submission
from .reader import Reader
from .rules import Rules

MAX_NOTE_DETAIL = 600  # characters
BUDGET_STEERS = 4

# Written into the analysis channel, in the model's own voice. The client never sees them.
_NOTES = {
    Fault.BUDGET_REACHED: "There is no more time to think. I must respond now.",
    Fault.CALL_REQUIRED: "I must call a function now.",
    Fault.MISSING_RECIPIENT: "A call must name one function. The functions are: {tools}.",
    Fault.AMBIGUOUS_RECIPIENT: "A call must name exactly one function. The functions are: {tools}.",
    Fault.UNKNOWN_TOOL: "That tool does not exist. The only tools are: {tools}.",
    Fault.CALL_NOT_ALLOWED: "I cannot call tools here. I must write my reply as text.",
    Fault.MISSING_ARGUMENTS: "The call to {tool} needs its arguments.",
    Fault.INVALID_ARGUMENTS: "My arguments for {tool} were not one valid JSON object. I must write them correctly.",
    Fault.ARGUMENTS_BREAK_SCHEMA: "My arguments for {tool} did not fit its schema. {detail}",
    Fault.NO_ANSWER: "I have not responded yet. I must do so now.",
    Fault.TOKEN_LOOP: "Let me go on.",
    Fault.REASONING_LOOP: "I am repeating myself. I must stop and respond now.",
    Fault.INVALID_ANSWER: "The answer must be valid JSON alone, with no other text and no code fence. {detail}",
}
# These were the model's own choice, so a sound header alone would lead it to the same one.
_NOTED_AT_ONCE = {
    Fault.UNKNOWN_TOOL,
    Fault.INVALID_ARGUMENTS,
    Fault.ARGUMENTS_BREAK_SCHEMA,
    Fault.REASONING_LOOP,
    Fault.INVALID_ANSWER,
}


class Steering:
    """Builds each submission of one turn, and never the same one twice: greedy decoding would repeat itself."""

    def __init__(self, vocabulary: Vocabulary, rules: Rules, reader: Reader) -> None:
        self.budget_steers = 0
        self._vocabulary, self._rules, self._reader, self._decoder = vocabulary, rules, reader, reader.decoder
        self._submitted: set[tuple[int, ...]] = set()
        self._notes: list[tuple[int, Passage]] = []  # each with the number of passages before it

    def first(self, *, skip_reasoning: bool) -> Submission:
        if not skip_reasoning:
            return self._submit([], render.NEW_MESSAGE, after_damage=False)
        self._notes.append((0, Passage(Kind.REASONING, "")))
        header = self._header_after_budget()
        return self._submit(self._prefix(header), header, after_damage=False)

    def length_after_budget(self) -> int:
        """The length of the prefix that a budget cut would submit. It changes nothing."""
        extra = [self._decoder.open_passage or Passage(Kind.REASONING, "")]
        if self.budget_steers:
            extra.append(self._note(Fault.BUDGET_REACHED, ""))
        return len(self._prefix([*render.closed(extra, self._rules.offer), *self._header_after_budget()]))

    def after(self, fault: Fault, *, detail: str, good_calls: int | None) -> Submission:
        """`detail` says what a schema check found, and `good_calls` how many calls came before the bad one."""
        decoder = self._decoder
        in_place = decoder.open_passage if fault is Fault.TOKEN_LOOP else None
        header = render.NEW_MESSAGE if in_place else self._header(fault)
        note = self._note(fault, detail)
        self.drop_damage(fault, good_calls, close=not in_place)
        if fault is Fault.TOKEN_LOOP and not (in_place or decoder.damaged_tool) and (prefix := self._answer_reopened()):
            return self._submit(prefix, HEADERS[Kind.ANSWER], after_damage=True, answer_begun=True)
        ending = render.opened(in_place, self._rules.offer) if in_place else header
        if fault is Fault.BUDGET_REACHED:
            self.budget_steers += 1
        noted = fault in _NOTED_AT_ONCE or (fault is Fault.BUDGET_REACHED and self.budget_steers > 1)
        if not noted and not ending and not self._prefix(()):
            ending = header = HEADERS[Kind.REASONING]
        prefix = None if noted else self._prefix(ending)
        while prefix is None or tuple(prefix) in self._submitted:
            self._notes.append((len(decoder.transcript.passages), note))
            prefix = self._prefix(ending)
        begun = in_place is not None and in_place.kind is Kind.ANSWER
        return self._submit(prefix, header, after_damage=not fault.is_steering, answer_begun=begun)

    def _answer_reopened(self) -> list[int] | None:
        """If the turn's last message is its answer, a new message would only invite the same again."""
        passages = self._decoder.transcript.passages
        if not passages or passages[-1].kind is not Kind.ANSWER or any(i >= len(passages) for i, _ in self._notes):
            return None
        prefix = self._prefix(())[: -len(render.tokens(render.BETWEEN_MESSAGES, self._vocabulary))]
        return None if tuple(prefix) in self._submitted else prefix

    def drop_damage(self, fault: Fault, good_calls: int | None, *, close: bool = True) -> None:
        decoder = self._decoder
        decoder.rewind(close=close)
        if good_calls is not None:
            decoder.retract(Kind.CALL, keeping=good_calls)
        if fault is Fault.INVALID_ANSWER:
            decoder.retract(Kind.ANSWER)
            self._reader.forget_answer()
        if fault is Fault.REASONING_LOOP:
            excess = self._reader.repeated_characters
            for passage in reversed(decoder.transcript.passages):
                if passage.kind is Kind.REASONING and excess > 0:
                    length = len(passage.text)
                    passage.text, excess = passage.text[: max(0, length - excess)], excess - length - len("\n")

    def _header(self, fault: Fault) -> Parts:
        offer, tool = self._rules.offer, self._decoder.damaged_tool
        if fault is Fault.BUDGET_REACHED:
            return self._header_after_budget()
        if fault in (Fault.CALL_NOT_ALLOWED, Fault.INVALID_ANSWER):
            return HEADERS[Kind.ANSWER]
        if tool and fault in (Fault.MISSING_ARGUMENTS, Fault.TOKEN_LOOP):
            return render.call_header(offer[tool])
        if fault in (Fault.MISSING_RECIPIENT, Fault.AMBIGUOUS_RECIPIENT):
            return self._any_call()
        return self._any_call() if offer.required and fault is not Fault.TOKEN_LOOP else render.NEW_MESSAGE

    def _any_call(self) -> Parts:
        offer = self._rules.offer
        if offer.named:
            return render.call_header(offer[offer.named])
        has_function = any(not tool.built_in for tool in offer.tools.values())
        return render.ANY_FUNCTION if has_function else render.NEW_MESSAGE

    def _header_after_budget(self) -> Parts:
        """Leave the choice between a call and an answer open for as long as the model allows."""
        if self._rules.offer.required:
            return self._any_call()
        if not self._rules.offer or self.budget_steers >= BUDGET_STEERS - 1:
            return HEADERS[Kind.ANSWER]
        return render.ANY_COMMENTARY if self.budget_steers == BUDGET_STEERS - 2 else render.NEW_MESSAGE

    def _note(self, fault: Fault, detail: str) -> Passage:
        tools = ", ".join(tool.recipient for tool in self._rules.offer.tools.values())
        if len(tools) > MAX_NOTE_DETAIL:
            tools = "those listed above"
        text = _NOTES[fault].format(tools=tools, tool=self._decoder.damaged_tool, detail=detail[:MAX_NOTE_DETAIL])
        return Passage(Kind.REASONING, text.strip())

    def _prefix(self, ending: Parts) -> list[int]:
        passages: list[Passage | None] = [p if p.text else None for p in self._decoder.transcript.passages]
        for index, note in reversed(self._notes):
            passages.insert(index, note)
        return render.tokens([*render.closed(filter(None, passages), self._rules.offer), *ending], self._vocabulary)

    def _submit(
        self, prefix: list[int], header: Parts, *, after_damage: bool, answer_begun: bool = False
    ) -> Submission:
        self._submitted.add(tuple(prefix))
        self._decoder.resume(render.tokens(header, self._vocabulary))
        limit = self._rules.max_tokens
        return Submission(
            prefix=prefix,
            max_tokens=None if limit is None else limit - self._decoder.position,
            answer="begun" if answer_begun else "next" if header == HEADERS[Kind.ANSWER] else "ahead",
            after_damage=after_damage,
        )
