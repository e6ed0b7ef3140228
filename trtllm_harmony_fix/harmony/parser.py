"""The incremental Harmony parser: token ids in, events out. docs/decoding.md states the rules that it follows."""

import dataclasses
import functools
import sys
from codecs import utf_8_decode
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from . import quoting, render
from .events import CallStart, Halt, Kind, Noted, ParserEvent, Progress, Segment, Text
from .faults import Fault, Remedy
from .header import ANALYSIS, CHANNEL_CHAR, COMMENTARY, CONSTRAIN_CHAR, FINAL, Author, read_header
from .message import OpenMessage
from .tokens import BANG, CHANNEL, CONSTRAIN, END, MARKERS, MESSAGE, START, STOP_TOKENS, Vocabulary, is_ordinary
from .tools import ToolSet
from .verdict import TurnState, Verdict, judge, judge_cut, recipient_fault

LOOP_LENGTH = 32
_UNLIMITED = sys.maxsize
_REASONING, _CALL = Kind.REASONING, Kind.CALL  # looking a member up on its enum is slow
_CALL_LIKE = ("{", "=", "functions")  # arguments, or the rest of a header that <|message|> broke into
_UNDECODABLE = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")
_NOTHING_YET = Progress()


def _characters(begun: bytes, more: bytes) -> tuple[str, bytes]:
    """The whole characters in these bytes, and the start of the next."""
    text, used = utf_8_decode(raw := begun + more)
    return text, raw[used:]


_remembered_characters = functools.lru_cache(4096)(_characters)  # an emoji takes the same few tokens each time


class Parser:
    """Reads one engine request's tokens. It never raises, and reads nothing after a Halt.

    The prompt ends in `start`, and then in `header`: the part of the next header that is ours, and not the model's.
    `reasoning_budget` cuts only a message that is held whole: the caller must stop reasoning that streams.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        tools: ToolSet,
        start: Progress = _NOTHING_YET,
        header: render.Parts = (),
        *,
        reasoning_budget: int | None = None,
        hold_arguments: int | None = None,
        preambles: bool = True,
    ) -> None:
        kinds = {ANALYSIS: _REASONING, COMMENTARY: Kind.PREAMBLE if preambles else _REASONING, FINAL: Kind.ANSWER}
        self.position = start.tokens
        self.reasoning_tokens = start.reasoning_tokens
        self.streaming_as: Kind | None = None  # what the current message is being sent as
        self.truncated = False
        self._vocabulary, self._plain, self._bytes = vocabulary, vocabulary.plain, vocabulary.seen
        self._turn = TurnState(tools, kinds, called=start.has(_CALL), answered=start.has(Kind.ANSWER))
        self._budget = _UNLIMITED if reasoning_budget is None else reasoning_budget
        self._hold = hold_arguments
        self._segments = list(start.segments)
        self._kept_until = self.position - (start.opened.tokens if start.opened else 0)
        self._last_sent = {
            s.kind is _REASONING: s.kind for s in start.messages if not s.tool
        }  # of reasoning, of content
        self._message = OpenMessage(first=True)
        self._events: list[ParserEvent] = []
        self._damage: Halt | None = None  # its progress is filled in once the token has been read to its end
        self._is_halted = False
        self._part_of_character = b""
        self._bang_run = self._held_bangs = 0
        self._maybe_quoted: list[int] = []
        self._complete_at: int | None = None  # the position at which a cut would lose nothing
        self._skim_until = -1  # the last position that `skim` may reach
        for token in render.tokens(render.header_of(start.opened, tools) if start.opened else header, vocabulary):
            self._read(token)
        if opened := start.opened:
            self._message.pieces, self._message.may_stream_as = [opened.text], None
            if opened.kind is not _CALL or (opened.is_long_call and hold_arguments is not None):
                self.streaming_as, self._message.streams_after = opened.kind, None
                self._message.scan()

    @property
    def progress(self) -> Progress:
        opened, kind = None, self.streaming_as
        if kind:
            opened = self._segment(kind, "".join(self._message.pieces), self._message.tool, less=self._held_bangs)
        return Progress(
            tuple(self._segments), opened, self.reasoning_tokens - (self._held_bangs if kind is _REASONING else 0)
        )

    @property
    def is_reasoning(self) -> bool:
        """Reasoning is the last thing that the model said."""
        return (self.streaming_as or (self._segments[-1].kind if self._segments else None)) is _REASONING

    def counts_as_reasoning(self, token: int) -> bool:
        return (self.streaming_as or self._message.may_stream_as) is _REASONING and is_ordinary(token)

    def skim(self, tokens: Sequence[int]) -> str | None:
        """The shortcut for tokens that only lengthen the body: the text to send, if any. None means `read` each."""
        count = len(tokens)
        if self.position + count > self._skim_until or not count:
            return None
        rest = self._part_of_character
        if count > 1 or rest or (text := self._plain.get(tokens[0])) is None:
            try:
                if count == 1:
                    text, rest = _remembered_characters(rest, self._bytes[tokens[0]])
                else:
                    text, rest = _characters(rest, b"".join(itemgetter(*tokens)(self._bytes)))
            except (KeyError, UnicodeDecodeError):  # one is special, `!`, not yet seen, or makes no character
                return None
        kind = self.streaming_as
        if kind is _REASONING:
            self.reasoning_tokens += count
        elif kind is _CALL and not self._message.json.extend(text, may_close=False):
            return None
        self._part_of_character = rest
        self.position += count
        self._message.pieces.append(text)
        return text if kind else ""

    def read(self, token: int) -> list[ParserEvent]:
        self._take(token)
        return self._flush()

    def finish(self, *, cut: bool = False) -> list[ParserEvent]:
        """End the turn. `cut` says that `max_tokens` ended it, not the model."""
        while self._maybe_quoted and not self._damage:
            self._settle(bool(quoting.is_quoted(self._maybe_quoted, self._vocabulary, is_last=True)))
        if not self._damage:
            self._add_held_bangs()
        if not self._damage and cut and self._complete_at != self.position:
            self.truncated = True
            if self.streaming_as is not _CALL:
                self._conclude(Verdict() if self.streaming_as else judge_cut(self._message, self._turn))
        elif not self._damage:
            self._add_bytes(b"", last=True)
            self._close(None)
            if not (self._damage or self._turn.answered or self._turn.called):
                self._note(Fault.NO_ANSWER)
        return self._flush()

    def release_bangs(self) -> list[ParserEvent]:
        """Give out the `!` tokens that are held in case they grow into a loop."""
        self._add_held_bangs()
        return self._flush()

    def _flush(self) -> list[ParserEvent]:
        events, self._events, message = self._events, [], self._message
        if self._damage and not self._is_halted:
            self._is_halted = True
            events.append(dataclasses.replace(self._damage, progress=self.progress))
        if self._damage or self._bang_run or self._maybe_quoted or message.interrupted:
            self._skim_until = -1
        elif self.streaming_as:
            self._skim_until = _UNLIMITED
        else:
            held_until = _UNLIMITED if message.streams_after is None else message.streams_after
            self._skim_until = held_until if message.tool else -1
        return events

    def _note(self, fault: Fault, **about: Any) -> None:
        if fault.remedy is Remedy.RECOVER or self._damage:
            self._events.append(Noted(fault, self.position))
        else:
            self._damage = Halt(fault, self.position, _NOTHING_YET, **about)

    # Tokens to messages

    def _take(self, token: int) -> None:
        if self._damage:
            return
        if self._maybe_quoted or (token in quoting.FRAMING and self._may_quote(token)):
            self._maybe_quoted.append(token)
            if (is_quoted := quoting.is_quoted(self._maybe_quoted, self._vocabulary)) is not None:
                self._settle(is_quoted)
        else:
            self.reasoning_tokens += self.counts_as_reasoning(token)
            self.position += 1
            self._read(token)

    def _may_quote(self, token: int) -> bool:
        kind = self.streaming_as
        if kind in (None, _CALL):
            return bool(self._message.header) and not self._turn.stopped and self._message.is_in_json_string(kind)
        return kind is Kind.ANSWER or (kind is Kind.PREAMBLE and token != END)  # a bare answer may follow that

    def _settle(self, is_quoted: bool) -> None:
        (first, *rest), self._maybe_quoted = self._maybe_quoted, []
        self.position += 1
        self._read(first, is_quoted=is_quoted)
        for token in rest:
            self._take(token)

    def _read(self, token: int, *, is_quoted: bool = False) -> None:
        if token == BANG:
            # Held until the run ends, so that none of a loop is sent.
            self._bang_run += 1
            self._held_bangs += 1
            if self._bang_run >= LOOP_LENGTH and not self._turn.stopped:
                self._note_loop()
            return
        self._add_held_bangs()
        self._bang_run = 0
        if is_ordinary(token):
            return self._add_bytes(self._vocabulary.bytes_of(token))
        self._add_bytes(b"", last=True)
        if is_quoted:
            self._note(Fault.QUOTED_TOKEN)
            self._add_bytes(MARKERS[token].encode())
        elif not self._damage:
            self._read_special(token)
        return None

    def _note_loop(self) -> None:
        message, tools = self._message, self._turn.tools
        header, _ = message.split(tools, ends_in_call=False)
        # A name that a loop broke into may be only the start of another.
        is_named = (message.header or header.has_content_type) and not recipient_fault(header, tools)
        self._note(
            Fault.TOKEN_LOOP, tool=min(header.tools) if is_named else "", had_begun=not message.is_between_messages
        )

    def _read_special(self, token: int) -> None:
        message, turn = self._message, self._turn
        if token == END:
            if message.is_between_messages and not message.pieces:
                self._note(Fault.STRAY_TOKENS)
            self._close(END)
        elif token in STOP_TOKENS:
            self._close(token)
            if not turn.stopped or self._kept_until == self.position:
                self._complete_at = self.position
            turn.stopped = True
        elif token == START:
            self._close(START)
            self._message.started = True
        elif token == CHANNEL or (token == CONSTRAIN and not message.header):
            if message.header:
                self._close(START)
            if not self._damage:
                self._message.has_framing = True
                self._message.pieces.append(CHANNEL_CHAR if token == CHANNEL else CONSTRAIN_CHAR)
        elif token == MESSAGE and not message.header:
            self._open_body()
        else:
            self._note(Fault.STRAY_TOKENS)
            message.interrupted = message.has_brace or bool(message.header and message.pieces)

    def _open_body(self) -> None:
        turn, before = self._turn, self._message
        header = read_header("".join(before.pieces), turn.tools, first=before.first)
        self._message = message = OpenMessage(
            first=before.first, started=before.started, has_framing=True, header=header
        )
        if turn.stopped or header.author is not Author.ASSISTANT:
            return
        if not (message.first or message.started):
            self._note(Fault.MISSING_START)
        if not header.regular:
            self._note(Fault.IRREGULAR_HEADER)
        if header.has_recipient:
            if turn.allows_no_more_calls:
                return
            if fault := recipient_fault(header, turn.tools):
                return self._note(fault)
            (message.tool,) = header.tools
            tool = turn.tools[message.tool]
            if self._hold is not None and not (tool.strict or tool.takes_text or tool.built_in):
                message.streams_after = self.position + self._hold
        elif header.channel == FINAL and turn.owes_call:
            self._note(Fault.CALL_REQUIRED)
        elif header.channel and not (header.tools and header.channel != FINAL):
            is_held = header.channel == COMMENTARY and header.has_content_type
            message.may_stream_as = None if is_held else turn.kinds[header.channel]
        return None

    # Bytes to text

    def _add_held_bangs(self) -> None:
        if self._held_bangs:
            self._add_bytes(b"!" * self._held_bangs)
            if not self._damage:  # if they broke a call, they stay out of its count of tokens
                self._held_bangs = 0

    def _add_bytes(self, raw: bytes, *, last: bool = False) -> None:
        if self._damage or not (raw := self._part_of_character + raw):
            return
        decoded, used = utf_8_decode(raw, "surrogateescape", last)
        self._part_of_character = raw[used:]
        if (text := decoded.translate(_UNDECODABLE)) != decoded:
            self._note(Fault.INVALID_UTF8)
            self._message.garbled = True
        if text:
            self._add_text(text)

    def _add_text(self, text: str) -> None:
        message = self._message
        if not text.isspace():
            message.garbled |= message.interrupted
            message.has_brace |= "{" in text
        if self.streaming_as is _CALL:
            return self._add_arguments(text)
        message.pieces.append(text)
        if self.streaming_as:
            message.interrupted = False
            self._events.append(Text(self.streaming_as, text))
        elif message.streams_after is not None and self.position > message.streams_after and not text.isspace():
            message.streams_after = None
            if message.scan() and message.json.is_open and not message.garbled:
                self.streaming_as = _CALL
                self._events += [CallStart(message.tool), Text(_CALL, "".join(message.pieces))]
        elif (kind := message.may_stream_as) and not text.isspace():
            message.may_stream_as = None
            on_commentary = message.header and message.header.channel == COMMENTARY
            if not (on_commentary and text.lstrip().startswith(_CALL_LIKE)):
                self.streaming_as = kind
                self._begin(kind, "".join(message.pieces))
        return None

    def _add_arguments(self, text: str) -> None:
        message = self._message
        if message.garbled or (sendable := message.json.take(text)) is None:
            return self._break_off_call()
        message.pieces.append(text)
        if sendable:
            self._events.append(Text(_CALL, sendable))
        return None

    def _break_off_call(self, bad_call: Segment | None = None) -> None:
        """A long call stays open, less the token that spoilt it."""
        self._note(Fault.INVALID_ARGUMENTS, tool=self._message.tool, bad_call=bad_call)
        self.position -= 1

    def _begin(self, kind: Kind, text: str) -> None:
        """Send the start of a message, on a new line if one of its sort came before."""
        if earlier := self._last_sent.get(kind is _REASONING):
            self._events.append(Text(earlier, "\n", is_separator=True))
        self._last_sent[kind is _REASONING] = kind
        self._events.append(Text(kind, text))

    # Messages to segments

    def _close(self, ending: int | None) -> None:
        if not self._damage and (self._message.pieces or not self._message.is_between_messages):
            self._conclude(judge(self._message, ending, self._turn))

    def _conclude(self, verdict: Verdict) -> None:
        message, (faults, kind, text, tool, began_call) = self._message, verdict
        bad_call = None
        if Fault.INVALID_ARGUMENTS in faults and not message.garbled:
            bad_call = Segment(_CALL, text, self.position - self._kept_until, tool)
        if self.streaming_as is _CALL and not kind:
            return self._break_off_call(bad_call)
        for fault in faults:
            self._note(fault, tool=tool, had_begun=began_call, bad_call=bad_call)
        if self.streaming_as and kind is not _CALL:
            kind, text = kind or self.streaming_as, "".join(message.pieces)
        elif kind and kind is not _CALL:
            if kind is _REASONING:
                room = self._budget - self.reasoning_tokens  # below 0 if the budget could not be enforced
                text, tokens = message.first_tokens(text, room if room >= 0 else _UNLIMITED)
                self.reasoning_tokens += tokens
            if text:
                self._begin(kind, text)
        if kind:
            self._segments.append(self._segment(kind, text, tool))
            self._events.append(self._segments[-1])
            self._kept_until = self.position
            self._turn.called |= kind is _CALL
            self._turn.answered |= kind is Kind.ANSWER
        self._message, self.streaming_as = OpenMessage(), None
        return None

    def _segment(self, kind: Kind, text: str, tool: str, less: int = 0) -> Segment:
        return Segment(kind, text, self.position - self._kept_until - less, tool, self.streaming_as is _CALL)
