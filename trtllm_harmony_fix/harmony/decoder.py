"""The incremental Harmony decoder. docs/decoding.md states the rules that it follows."""

import sys
from collections.abc import Sequence

from . import calls, json_text
from .characters import CharacterJoiner
from .faults import Fault, Remedy
from .header import ANALYSIS, CHANNEL_MARK, COMMENTARY, CONSTRAIN_MARK, FINAL, Author, Header, read_header
from .message import Message
from .tokens import BANG, CALL, CHANNEL, CONSTRAIN, END, MESSAGE, RETURN, START, STOP_TOKENS, Vocabulary, is_ordinary
from .tools import Offer
from .transcript import Kind, Passage, Text, Transcript

LOOP_LENGTH = 32
UNLIMITED = sys.maxsize
_REASONING = Kind.REASONING  # looking a member up on its enum is slow
_CALL_LIKE = ("{", "=", "functions")  # arguments, or the rest of a header that <|message|> broke into
_FILLER = " \t\r\n.,;:!?-…"


class Decoder:
    """Reads one turn, from just after the prompt's `<|start|>assistant`. It never raises on any tokens.

    Text comes back from `feed` and `finish`; calls collect in `transcript`. `faults` gives the position at which each
    fault was first seen. One that cannot be read past is `damage`, and nothing more is read until `resume`.
    """

    def __init__(
        self, vocabulary: Vocabulary, offer: Offer, *, reasoning_budget: int = UNLIMITED, preambles: bool = True
    ) -> None:
        self.transcript = Transcript()
        self.faults: dict[Fault, int] = {}
        self.damage: Fault | None = None
        self.damaged_tool: str | None = None  # the offered tool that the damaged message names
        self.bad_call: Passage | None = None  # a call that is sound but for its JSON, as written
        self.truncated = False
        self.position = 0
        self.reasoning_tokens = 0
        self.reasoning_budget = reasoning_budget
        self._vocabulary, self._offer = vocabulary, offer
        preamble = Kind.PREAMBLE if preambles else Kind.REASONING
        self._kinds = {ANALYSIS: Kind.REASONING, COMMENTARY: preamble, FINAL: Kind.ANSWER}
        self._characters = CharacterJoiner()
        self._message = Message(first=True)
        self._bang_run = self._held_bangs = 0
        self._stopped = False
        self._kept_until = 0  # where the last passage ended
        self._complete_at: int | None = None  # the position at which a cut would lose nothing
        self._plain = vocabulary.plain
        self._is_mid_body = False  # so plain tokens need only be added to it

    def feed(self, tokens: Sequence[int]) -> list[Text]:
        if self._is_mid_body:
            message, count = self._message, len(tokens)
            kind = message.streaming_as
            try:
                if kind is None:
                    message.pieces += [self._plain[tokens[0]]] if count == 1 else [self._plain[t] for t in tokens]
                    self.position += count
                    return []
                text = self._plain[tokens[0]] if count == 1 else "".join([self._plain[t] for t in tokens])
            except KeyError:
                return self._feed_each(tokens)  # one is special, part of a character, or not yet seen
            if kind is _REASONING:
                if self.reasoning_tokens + count > self.reasoning_budget:
                    return self._feed_each(tokens)
                self.reasoning_tokens += count
            self.position += count
            message.pieces.append(text)
            return [(kind, text)] if text else []
        return self._feed_each(tokens)

    def _feed_each(self, tokens: Sequence[int]) -> list[Text]:
        for token in tokens:
            if self.damage or not self._within_budget(token):
                break
            self.position += 1
            self._read(token)
        unsettled = self.damage or self._bang_run or self._characters.is_mid_character
        self._is_mid_body = not unsettled and self._message.is_mid_body
        return self.transcript.take_unsent()

    def finish(self, *, cut: bool = False) -> list[Text]:
        """End the turn. `cut` says that `max_tokens` ended it, not the model."""
        self._is_mid_body = False
        if self.damage:
            return []
        self._release_bangs()
        self.truncated = cut and self._complete_at != self.position
        if self.truncated:
            self._close_cut()
        else:
            self._add_bytes(b"", last=True)
            self._close(None)
            if not (self.damage or self.transcript.answered or self.transcript.called):
                self.note(Fault.NO_ANSWER)
        return self.transcript.take_unsent()

    def note(self, fault: Fault) -> None:
        """Record a fault, whether the decoder or its caller found it."""
        self.faults.setdefault(fault, self.position)
        if fault.remedy is not Remedy.RECOVER:
            self.damage, self._is_mid_body = self.damage or fault, False

    @property
    def is_streaming(self) -> bool:
        return self._message.streaming_as is not None

    @property
    def is_reasoning(self) -> bool:
        """Reasoning is the last thing that the model said."""
        passages = self.transcript.passages
        return (self._message.streaming_as or (passages[-1].kind if passages else None)) is Kind.REASONING

    # Going on after damage

    @property
    def open_passage(self) -> Passage | None:
        """The part of the current message that has been sent."""
        if not (kind := self._message.streaming_as):
            return None
        return Passage(kind, "".join(self._message.pieces), self.position - self._held_bangs - self._kept_until)

    def rewind(self, *, close: bool) -> None:
        """Forget all that was read but not sent or kept. With `close`, what comes next is a new message."""
        passage = self.open_passage
        if self._message.streaming_as is Kind.REASONING:
            self.reasoning_tokens -= self._held_bangs
        self.position = self._kept_until + (passage.tokens if passage else 0)
        self._characters, self._bang_run, self._held_bangs = CharacterJoiner(), 0, 0
        if close or not passage:
            if passage:
                self._keep(passage.kind, passage.text)
            self._message = Message(first=True)

    def retract(self, kind: Kind, *, keeping: int = 0) -> None:
        """After `rewind`, also forget answers or calls that turned out to be wrong."""
        self.position = self._kept_until = self._kept_until - self.transcript.retract(kind, keeping=keeping)

    def keep_as_written(self, bad_call: Passage) -> None:
        """After `rewind`, deliver a call in spite of its JSON."""
        self.position += bad_call.tokens
        self._keep(Kind.CALL, bad_call.text, bad_call.tool)

    def resume(self, header: Sequence[int] = ()) -> None:
        """Read on. `header` is the part of the next header that the prompt now holds; it is not the model's."""
        self.damage = self.damaged_tool = self.bad_call = self._complete_at = None
        self._stopped = self.truncated = False
        self.transcript.calls_before_resume = self.transcript.calls
        for token in header:
            self._read(token)

    # Tokens to messages

    def _within_budget(self, token: int) -> bool:
        message = self._message
        if (message.streaming_as or message.may_stream_as) is Kind.REASONING and is_ordinary(token):
            if self.reasoning_tokens >= self.reasoning_budget:
                self._release_bangs()
                self.note(Fault.BUDGET_REACHED)
                return False
            self.reasoning_tokens += 1
        return True

    def _read(self, token: int) -> None:
        if token == BANG:
            # Held until the run ends, so that none of a loop is sent.
            self._bang_run += 1
            self._held_bangs += 1
            if self._bang_run >= LOOP_LENGTH and not self._stopped:
                self._note_damaged_call(Fault.TOKEN_LOOP, self._message.split(self._offer, ends_in_call=False)[0])
            return
        self._release_bangs()
        self._bang_run = 0
        if is_ordinary(token):
            self._add_bytes(self._vocabulary.bytes_of(token))
        else:
            self._add_bytes(b"", last=True)
            self._read_special(token)

    def _read_special(self, token: int) -> None:
        message = self._message
        if token == END:
            if message.is_gap and not message.pieces:
                self.note(Fault.STRAY_TOKENS)
            self._close(END)
        elif token in STOP_TOKENS:
            self._close(token)
            if not self._stopped or self._kept_until == self.position:
                self._complete_at = self.position
            self._stopped = True
        elif token == START:
            self._close(START)
            self._message.started = True
        elif token == CHANNEL:
            if message.header:
                self._close(START)
            self._mark(CHANNEL_MARK)
        elif token == CONSTRAIN and not message.header:
            self._mark(CONSTRAIN_MARK)
        elif token == MESSAGE and not message.header:
            self._open_body()
        else:
            self.note(Fault.STRAY_TOKENS)
            message.interrupted = message.has_brace or bool(message.header and message.pieces)

    def _mark(self, mark: str) -> None:
        self._message.marked = True
        self._message.pieces.append(mark)

    def _release_bangs(self) -> None:
        if self._held_bangs:
            count, self._held_bangs = self._held_bangs, 0
            self._add_bytes(b"!" * count)

    def _add_bytes(self, raw: bytes, *, last: bool = False) -> None:
        text, replaced = self._characters.join(raw, last=last)
        if replaced:
            self.note(Fault.INVALID_UTF8)
            self._message.garbled = True
        if text:
            self._add_text(text)

    def _add_text(self, text: str) -> None:
        message = self._message
        message.pieces.append(text)
        if message.streaming_as:
            self.transcript.unsent.append((message.streaming_as, text))
        elif not text.isspace():
            message.garbled |= message.interrupted
            message.has_brace |= "{" in text
            kind, message.may_stream_as = message.may_stream_as, None
            on_commentary = message.header and message.header.channel == COMMENTARY
            if kind and not (on_commentary and text.lstrip().startswith(_CALL_LIKE)):
                message.streaming_as = kind
                self.transcript.begin(kind, "".join(message.pieces))

    def _open_body(self) -> None:
        message = self._message
        header = read_header("".join(message.pieces), self._offer, first=message.first)
        self._message = Message(first=message.first, started=message.started, marked=True, header=header)
        if self._stopped or header.author is not Author.ASSISTANT:
            return
        if not (message.first or message.started):
            self.note(Fault.MISSING_START)
        if not header.regular:
            self.note(Fault.IRREGULAR_HEADER)
        if header.has_recipient:
            if not self._has_its_one_call and (fault := calls.recipient_fault(header, self._offer)):
                self.note(fault)
        elif header.channel == FINAL and self._owes_call:
            self.note(Fault.CALL_REQUIRED)
        elif header.channel and not (header.tools and header.channel != FINAL):
            held = header.channel == COMMENTARY and header.has_content_type
            self._message.may_stream_as = None if held else self._kinds[header.channel]

    @property
    def _owes_call(self) -> bool:
        return self._offer.required and not self.transcript.called

    @property
    def _has_its_one_call(self) -> bool:
        return self.transcript.called and not self._offer.parallel

    # Messages to text and calls

    def _close(self, ending: int | None) -> None:
        """`ending` is the token that ended the message: START for a missing <|end|>, None for a stripped stop."""
        message = self._message
        if message.is_gap and not message.pieces:
            return
        header, body = message.split(self._offer, ends_in_call=ending in (CALL, None))
        if ending is None:
            ending = CALL if header.has_recipient or (header.tools and header.channel != FINAL) else RETURN
        may_be_call = header.author is Author.TOOL_NAME and ending == CALL and not self._stopped
        if header.author is not Author.ASSISTANT and not may_be_call:
            self.note(Fault.TEXT_AFTER_STOP if self._stopped else Fault.FOREIGN_ROLE)
        elif header.has_recipient or (ending == CALL and header.channel != FINAL):
            self._close_call(header, body, ending)
        elif self._stopped:
            self.note(Fault.TEXT_AFTER_STOP)
        else:
            self._close_prose(header, body, ending)
        self._message = Message()

    def _close_call(self, header: Header, body: str, ending: int) -> None:
        if self._message.streaming_as:
            self._keep(self._message.streaming_as, body)
        if self._has_its_one_call:
            return self.note(Fault.EXTRA_CALL)
        fault = calls.recipient_fault(header, self._offer) or self._add_call(header, body, ending)
        # Past the stop token (ignore_eos) the model rambles; only the sibling of a real call is worth failing for.
        if fault and self._stopped and not (self.transcript.called and header.has_recipient):
            self.note(Fault.TEXT_AFTER_STOP)
        elif fault:
            self._note_damaged_call(fault, header)
            if fault is Fault.INVALID_ARGUMENTS and self.damaged_tool and not self._message.garbled:
                self.bad_call = Passage(Kind.CALL, body, self.position - self._kept_until, self.damaged_tool)
        return None

    def _add_call(self, header: Header, body: str, ending: int) -> Fault | None:
        (name,) = header.tools
        tool = self._offer[name]
        arguments, fault = calls.read_arguments(tool, self._message, body, ending)
        if arguments is None:
            return fault
        if fault:
            self.note(fault)
        self._note_framing(ending, (CALL,))
        if not header.regular:
            self.note(Fault.IRREGULAR_HEADER)
        if header.channel != COMMENTARY and not tool.built_in:
            self.note(Fault.WRONG_CHANNEL)
        if self._stopped:
            self.note(Fault.CALL_AFTER_STOP)
        self._keep(Kind.CALL, arguments, name)
        return None

    def _note_damaged_call(self, fault: Fault, header: Header) -> None:
        self.note(fault)
        # A name that a loop broke into may be only the start of another.
        name_is_whole = fault is not Fault.TOKEN_LOOP or self._message.header or header.has_content_type
        if name_is_whole and not calls.recipient_fault(header, self._offer):
            (self.damaged_tool,) = header.tools

    def _close_prose(self, header: Header, body: str, ending: int) -> None:
        message, ends_turn = self._message, ending in STOP_TOKENS
        is_filler = not (message.header or header.channel or body.strip(_FILLER))
        if message.is_gap and (is_filler or ending == START or self.transcript.answered):
            return self.note(Fault.STRAY_TOKENS)
        if is_filler or message.is_broken_off_header(header, body) or not body.strip():
            return self.note(Fault.EMPTY_MESSAGE)
        if calls.may_be_nameless_call(header, body, self._offer) and json_text.resembles_json(body):
            return self.note(Fault.MISSING_RECIPIENT)
        kind = self._kinds[header.channel or ANALYSIS]
        if header.channel is None:
            self.note(Fault.UNUSABLE_CHANNEL)
        if ends_turn and header.channel in (None, COMMENTARY):
            kind = Kind.ANSWER
            if header.channel:
                self.note(Fault.WRONG_CHANNEL)
        self._note_framing(ending, (END, RETURN))
        if kind is Kind.ANSWER and self._owes_call:
            self.note(Fault.CALL_REQUIRED)
            return self._keep(message.streaming_as, body) if message.streaming_as else None
        return self._keep(kind, body if message.streaming_as else self._release(kind, body))

    def _close_cut(self) -> None:
        """Release held text that cannot be part of a header or a call."""
        message = self._message
        if message.streaming_as:
            return self._keep(message.streaming_as, "".join(message.pieces))
        header, body = message.split(self._offer, ends_in_call=True)
        if self._stopped or header.author is not Author.ASSISTANT or header.has_recipient or header.tools:
            return None
        too_short = len(body.split(maxsplit=1)) < (1 if message.header else 2)
        kind = self._kinds[header.channel or ANALYSIS]
        if too_short or calls.may_be_nameless_call(header, body, self._offer):
            return None
        if not message.header:
            self.note(Fault.MISSING_MESSAGE_TOKEN)
        if header.channel is None:
            self.note(Fault.UNUSABLE_CHANNEL)
        return self._keep(kind, self._release(kind, body))

    def _release(self, kind: Kind, body: str) -> str:
        """Send a body that was held, or as much of it as the reasoning budget allows."""
        if kind is Kind.REASONING:
            body, tokens = self._message.first_tokens(body, self.reasoning_budget - self.reasoning_tokens)
            self.reasoning_tokens += tokens
        if body:
            self.transcript.begin(kind, body)
        return body

    def _keep(self, kind: Kind, text: str, tool: str = "") -> None:
        self.transcript.keep(Passage(kind, text, self.position - self._kept_until, tool))
        self._kept_until = self.position

    def _note_framing(self, ending: int, expected: tuple[int, ...]) -> None:
        if not self._message.header:
            self.note(Fault.MISSING_MESSAGE_TOKEN)
        if ending not in expected:
            self.note(Fault.MISSING_END if ending == START else Fault.WRONG_TERMINATOR)
