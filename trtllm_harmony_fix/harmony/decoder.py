"""The incremental Harmony decoder. docs/decoding.md states the rules that it follows."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from . import json_text
from .characters import CharacterJoiner
from .faults import Fault
from .header import ANALYSIS, CHANNEL_MARK, COMMENTARY, CONSTRAIN_MARK, FINAL, Author, Header, read_header, split_message
from .tokens import BANG, CALL, CHANNEL, CONSTRAIN, END, MESSAGE, RETURN, START, STOP_TOKENS, Vocabulary, is_ordinary
from .tools import Call, Offer

LOOP_LENGTH = 32
_FILLER = " \t\r\n.,;:!?-…"


class Kind(enum.Enum):
    REASONING = enum.auto()
    PREAMBLE = enum.auto()
    ANSWER = enum.auto()


class Text(NamedTuple):
    kind: Kind
    text: str


_KIND_OF_CHANNEL = {ANALYSIS: Kind.REASONING, COMMENTARY: Kind.PREAMBLE, FINAL: Kind.ANSWER}


@dataclass
class _Message:
    """The message being read. `pieces` is its header until <|message|>, and its body from then on."""

    first: bool = False
    started: bool = False  # by <|start|>
    header: Header | None = None
    pieces: list[str] = field(default_factory=list)
    may_stream: bool = False
    streaming_as: Kind | None = None
    interrupted: bool = False  # a stray special token came after some of the body
    garbled: bool = False  # the body is not quite what the model meant to write

    @property
    def is_gap(self) -> bool:
        """So far it is only what came after the last message, with no mark of a header."""
        marked = self.header or CHANNEL_MARK in self.pieces or CONSTRAIN_MARK in self.pieces
        return not (self.first or self.started or marked)


class Decoder:
    """Reads one turn, from just after the prompt's `<|start|>assistant`. It never raises on any tokens.

    Text comes back from `feed` and `finish`. Calls collect in `calls`. `faults` gives the position at which each fault
    was first seen. The first unrecoverable one is `damage`, and nothing is read after it.
    """

    def __init__(self, vocabulary: Vocabulary, offer: Offer) -> None:
        self.calls: list[Call] = []
        self.faults: dict[Fault, int] = {}
        self.damage: Fault | None = None
        self.answered = False
        self.truncated = False
        self.position = 0
        self._vocabulary, self._offer = vocabulary, offer
        self._characters = CharacterJoiner()
        self._message = _Message(first=True)
        self._texts: list[Text] = []
        self._has_reasoning = False
        self._last_content: Kind | None = None
        self._bang_run = self._held_bangs = 0
        self._stopped = False
        self._complete_at: int | None = None  # the position at which a cut would lose nothing
        self._plain_kind: Kind | None = None  # set while ordinary text can pass straight through

    def feed(self, tokens: Sequence[int]) -> list[Text]:
        if self._plain_kind:
            try:
                text = "".join(map(self._vocabulary.plain_text.__getitem__, tokens))
            except KeyError:
                pass  # a special token, part of a character, or a token not seen before: the loop below reads it
            else:
                self.position += len(tokens)
                self._message.pieces.append(text)
                return [Text(self._plain_kind, text)] if text else []
        for token in tokens:
            if self.damage:
                break
            self._read(token)
            self.position += 1
        unsettled = self.damage or self._bang_run or self._characters.is_mid_character
        self._plain_kind = None if unsettled else self._message.streaming_as
        return self._take_texts()

    def finish(self, *, cut: bool = False) -> list[Text]:
        """End the turn. `cut` says that `max_tokens` ended it, not the model."""
        self._plain_kind = None
        if self.damage:
            return []
        self._release_bangs()
        self.truncated = cut and self._complete_at != self.position
        if self.truncated:
            self._close_cut()
        else:
            self._add_bytes(b"", last=True)
            self._close(None)
            if not (self.damage or self.answered or self.calls):
                self._fault(Fault.NO_ANSWER)
        return self._take_texts()

    # Tokens to messages

    def _read(self, token: int) -> None:
        if token == BANG:
            # Held until the run ends, so that none of a loop is sent.
            self._bang_run += 1
            self._held_bangs += 1
            if self._bang_run >= LOOP_LENGTH and not self._stopped:
                self._fault(Fault.TOKEN_LOOP)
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
                self._fault(Fault.STRAY_TOKENS)
            self._close(END)
        elif token in STOP_TOKENS:
            calls = len(self.calls)
            self._close(token)
            if not self._stopped or len(self.calls) > calls:
                self._complete_at = self.position + 1
            self._stopped = True
        elif token == START:
            self._close(START)
            self._message.started = True
        elif token == CHANNEL:
            if message.header:
                self._close(START)
            self._message.pieces.append(CHANNEL_MARK)
        elif token == CONSTRAIN and not message.header:
            message.pieces.append(CONSTRAIN_MARK)
        elif token == MESSAGE and not message.header:
            self._open_body()
        else:
            self._fault(Fault.STRAY_TOKENS)
            message.interrupted = bool(message.pieces)

    def _release_bangs(self) -> None:
        if self._held_bangs:
            count, self._held_bangs = self._held_bangs, 0
            self._add_bytes(b"!" * count)

    def _add_bytes(self, raw: bytes, *, last: bool = False) -> None:
        text, replaced = self._characters.join(raw, last=last)
        if replaced:
            self._fault(Fault.INVALID_UTF8)
            self._message.garbled = True
        if text:
            self._add_text(text)

    def _add_text(self, text: str) -> None:
        message = self._message
        message.pieces.append(text)
        if message.streaming_as:
            self._texts.append(Text(message.streaming_as, text))
        elif text.isspace():
            return
        elif message.may_stream and message.header and message.header.channel:
            message.may_stream = False
            if not (message.header.channel == COMMENTARY and text.lstrip().startswith("{")):
                message.streaming_as = _KIND_OF_CHANNEL[message.header.channel]
                self._send(message.streaming_as, "".join(message.pieces))
        elif message.interrupted and (message.header or any("{" in piece for piece in message.pieces[:-1])):
            message.garbled = True
        message.interrupted = False

    def _open_body(self) -> None:
        message = self._message
        header = message.header = read_header("".join(message.pieces), self._offer, first=message.first)
        message.pieces, message.interrupted, message.garbled = [], False, False
        if self._stopped or header.author is not Author.ASSISTANT:
            return
        if not (message.first or message.started):
            self._fault(Fault.MISSING_START)
        if not header.regular:
            self._fault(Fault.IRREGULAR_HEADER)
        if header.has_recipient:
            if fault := self._recipient_fault(header):
                self._fault(fault)
        elif header.channel == FINAL:
            message.may_stream = True
        elif not header.tools:
            message.may_stream = header.channel == ANALYSIS or not header.has_content_type

    def _header_and_body(self, *, ends_in_call: bool) -> tuple[Header, str]:
        message = self._message
        if message.header:
            return message.header, "".join(message.pieces)
        return split_message(
            message.pieces, self._offer, first=message.first, started=message.started, ends_in_call=ends_in_call
        )

    # Messages to text and calls

    def _close(self, ending: int | None) -> None:
        """`ending` is the token that ended the message: START for a missing <|end|>, None for a stripped stop."""
        message = self._message
        if message.is_gap and not message.pieces:
            return
        header, body = self._header_and_body(ends_in_call=ending in (CALL, None))
        if ending is None:
            ending = CALL if header.has_recipient or (header.tools and header.channel != FINAL) else RETURN
        may_be_call = header.author is Author.TOOL_NAME and ending == CALL and not self._stopped
        if header.author is not Author.ASSISTANT and not may_be_call:
            self._fault(Fault.TEXT_AFTER_STOP if self._stopped else Fault.FOREIGN_ROLE)
        elif header.has_recipient or (ending == CALL and header.channel != FINAL):
            self._close_call(header, body, ending)
        elif self._stopped:
            self._fault(Fault.TEXT_AFTER_STOP)
        else:
            self._close_prose(header, body, ending)
        self._message = _Message()

    def _close_call(self, header: Header, body: str, ending: int) -> None:
        fault = self._recipient_fault(header) or self._add_call(header, body, ending)
        # Past the stop token (ignore_eos) the model rambles; only the sibling of a real call is worth failing for.
        if fault and self._stopped and not (self.calls and header.has_recipient):
            fault = Fault.TEXT_AFTER_STOP
        if fault:
            self._fault(fault)

    def _recipient_fault(self, header: Header) -> Fault | None:
        if not self._offer:
            return Fault.CALL_NOT_ALLOWED
        if len(header.tools) + len(header.other_names) > 1:
            return Fault.AMBIGUOUS_RECIPIENT
        if header.tools:
            return None
        return Fault.UNKNOWN_TOOL if header.names_unknown_tool else Fault.MISSING_RECIPIENT

    def _add_call(self, header: Header, body: str, ending: int) -> Fault | None:
        (name,) = header.tools
        tool, message = self._offer[name], self._message
        arguments = body if tool.takes_text else json_text.arguments_in(body)
        if not body.strip():
            if tool.takes_text or tool.parameters.get("required") or ending == START:
                return Fault.MISSING_ARGUMENTS
            arguments = "{}"
            self._fault(Fault.EMPTY_ARGUMENTS)
        elif arguments is None or message.garbled:
            return Fault.INVALID_ARGUMENTS
        elif arguments != body:
            self._fault(Fault.TRAILING_BRACKETS)
        self._note_framing(ending, (CALL,))
        if not header.regular:
            self._fault(Fault.IRREGULAR_HEADER)
        if header.channel != COMMENTARY and not tool.built_in:
            self._fault(Fault.WRONG_CHANNEL)
        if self._stopped:
            self._fault(Fault.CALL_AFTER_STOP)
        self.calls.append(Call(name, arguments))
        return None

    def _close_prose(self, header: Header, body: str, ending: int) -> None:
        message, ends_turn = self._message, ending in STOP_TOKENS
        is_filler = not (message.header or header.channel or body.strip(_FILLER))
        if message.is_gap and (is_filler or ending == START or self.answered):
            return self._fault(Fault.STRAY_TOKENS)
        if is_filler or not body.strip():
            return self._fault(Fault.EMPTY_MESSAGE)
        if header.channel is None:
            self._fault(Fault.UNUSABLE_CHANNEL)
            kind = Kind.ANSWER if ends_turn else Kind.REASONING
        elif header.channel != COMMENTARY:
            kind = _KIND_OF_CHANNEL[header.channel]
        elif self._may_be_nameless_call(header, body) and json_text.resembles_json(body):
            return self._fault(Fault.MISSING_RECIPIENT)
        elif ends_turn:
            self._fault(Fault.WRONG_CHANNEL)
            kind = Kind.ANSWER
        else:
            kind = Kind.PREAMBLE
        self._note_framing(ending, (END, RETURN))
        self.answered |= kind is Kind.ANSWER
        if not message.streaming_as:
            self._send(kind, body)
        return None

    def _close_cut(self) -> None:
        """Release held text that cannot be part of a header or a call."""
        message = self._message
        if message.streaming_as or self._stopped:
            return
        header, body = self._header_and_body(ends_in_call=True)
        if header.author is not Author.ASSISTANT or header.has_recipient or header.tools:
            return
        if len(body.split(maxsplit=1)) < (1 if message.header else 2) or self._may_be_nameless_call(header, body):
            return
        if not message.header:
            self._fault(Fault.MISSING_MESSAGE_TOKEN)
        if header.channel is None:
            self._fault(Fault.UNUSABLE_CHANNEL)
        self._send(_KIND_OF_CHANNEL[header.channel or ANALYSIS], body)

    def _may_be_nameless_call(self, header: Header, body: str) -> bool:
        held = header.has_content_type or body.lstrip().startswith("{")
        return bool(self._offer) and header.channel == COMMENTARY and held

    def _note_framing(self, ending: int, expected: tuple[int, ...]) -> None:
        if not self._message.header:
            self._fault(Fault.MISSING_MESSAGE_TOKEN)
        if ending not in expected:
            self._fault(Fault.MISSING_END if ending == START else Fault.WRONG_TERMINATOR)

    def _send(self, kind: Kind, text: str) -> None:
        """Send the start of a message, on a new line if one of its sort came before."""
        if kind is Kind.REASONING:
            earlier = kind if self._has_reasoning else None
            self._has_reasoning = True
        else:
            earlier, self._last_content = self._last_content, kind
        if earlier:
            self._texts.append(Text(earlier, "\n"))
        self._texts.append(Text(kind, text))

    def _fault(self, fault: Fault) -> None:
        self.faults.setdefault(fault, self.position)
        if not fault.recoverable:
            self.damage = self.damage or fault

    def _take_texts(self) -> list[Text]:
        texts, self._texts = self._texts, []
        return texts
