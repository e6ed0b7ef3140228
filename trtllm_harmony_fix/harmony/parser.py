"""The incremental Harmony parser: token ids in, events out. docs/how-it-works.md states the rules that it follows."""

import dataclasses
import functools
import sys
from codecs import utf_8_decode
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from . import doubts, header_fragments, loops, quoting, render
from .argument_stream import TRAIL, ArgumentStream
from .events import CallStart, Doubt, Doubted, Halt, Kind, Noted, ParserEvent, Progress, Segment, Text
from .faults import Fault, Remedy
from .header import ANALYSIS, CHANNEL_CHAR, COMMENTARY, CONSTRAIN_CHAR, FINAL, Author, Header, read_header
from .loops import IDLE_RUN
from .message import OpenMessage
from .tokens import BANG, CHANNEL, CONSTRAIN, END, MARKERS, MESSAGE, START, STOP_TOKENS, Vocabulary, is_ordinary
from .tools import ToolSet
from .transcript import Transcript
from .verdict import TurnState, Verdict, judge, judge_cut, recipient_fault

_UNLIMITED = sys.maxsize
_REASONING, _CALL = Kind.REASONING, Kind.CALL  # looking a member up on its enum is slow
_UNDECODABLE = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")
_NOTHING_YET = Progress()


def _characters(begun: bytes, more: bytes) -> tuple[str, bytes]:
    """Decode `begun + more`. Returns the whole characters, and the bytes of an unfinished last character."""
    text, used = utf_8_decode(raw := begun + more)
    return text, raw[used:]


_remembered_characters = functools.lru_cache(4096)(_characters)  # an emoji takes the same few tokens each time


def _is_settled_call(header: Header, tools: ToolSet) -> bool:
    """Whether the text after this call's header is surely its body, and not more of the header.

    That holds for a free-form tool, whose body may be any words, and for a bad recipient that no further header text
    could correct.
    """
    is_past_name = header.has_content_type or not tools
    return any(tools[name].takes_text for name in header.tools) or bool(is_past_name and recipient_fault(header, tools))


class Parser:
    """Parses the tokens of one engine request. It never raises on bad output, and reads nothing after a Halt.

    `start` is what earlier requests of the turn have kept. `header` is the part of the next header that we wrote into
    the prompt after that. `reasoning_budget` shortens only a message that is held back whole: the caller must stop
    reasoning that is being streamed.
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
        trail: int = TRAIL,
        json_answer: bool = False,
        legacy: bool = False,
    ) -> None:
        kinds = {ANALYSIS: _REASONING, COMMENTARY: _REASONING if json_answer else Kind.PREAMBLE, FINAL: Kind.ANSWER}
        self.position = start.tokens
        self.streaming_as: Kind | None = None  # what the current message is being sent as
        self.truncated = False
        self._vocabulary, self._plain, self._bytes = vocabulary, vocabulary.plain, vocabulary.seen
        self._blank = vocabulary.blank
        self._turn = TurnState(tools, kinds, start.has(_CALL), start.has(Kind.ANSWER), legacy)
        self._json_answer = json_answer
        self._hold, self._trail = hold_arguments, trail
        self._transcript = Transcript(start, reasoning_budget)
        self._events = self._transcript.events
        self._has_read_past_opening = False
        self._last_remark = next((segment.text.strip() for segment in start.segments[-1:] if segment.stopped_turn), "")
        self._stops_at_remark = False
        self._idle_run = 0  # tokens since the model last said anything
        self._kept_until = self.position - (start.opened.tokens if start.opened else 0)
        self._message = OpenMessage(first=True)
        self._damage: Halt | None = None  # the first halt; `_flush` fills in its progress once the token is read
        self._is_halted = False
        self._part_of_character = b""
        self._bang_run = self._held_bangs = 0
        self._maybe_quoted: list[int] = []
        # The position just after a stop token, where `max_tokens` cuts nothing off.
        self._complete_at: int | None = None
        self._skim_until = -1  # the last position that `skim` may reach
        for token in render.tokens(render.header_of(start.opened, tools) if start.opened else header, vocabulary):
            self._read(token)
        if opened := start.opened:
            message = self._message
            message.pieces, message.is_undecided, message.tool = [opened.text], False, opened.tool
            if opened.is_streamed:
                self.streaming_as, message.stream = _CALL, ArgumentStream(trail, opened.text)
            elif opened.kind is not _CALL:
                self.streaming_as = message.kind = opened.kind

    @property
    def progress(self) -> Progress:
        message, kind, opened = self._message, self.streaming_as, None
        if kind is _CALL and message.stream:
            tokens = message.body_start + message.stream.sent_tokens - self._kept_until
            opened = Segment(kind, message.stream.sent, tokens, message.tool, is_streamed=True)
        elif kind:
            opened = Segment(kind, message.text, self.position - self._kept_until - self._held_bangs)
        reasoning_tokens = self.reasoning_tokens - (self._held_bangs if kind is _REASONING else 0)
        return Progress(self._transcript.segments, opened, reasoning_tokens)

    @property
    def reasoning_tokens(self) -> int:
        return self._transcript.reasoning_tokens

    @property
    def is_reasoning(self) -> bool:
        """Whether the model's latest text is reasoning."""
        return self.streaming_as is _REASONING if self.streaming_as else self._transcript.ends_in_reasoning

    def counts_as_reasoning(self, token: int) -> bool:
        return self._message.kind is _REASONING and is_ordinary(token)

    def skim(self, tokens: Sequence[int]) -> str | None:
        """The fast path, for tokens that only lengthen the current body.

        Returns the text to send, which may be empty. None means that nothing was taken, and that the caller must `read`
        each token.
        """
        count = len(tokens)
        if self.position + count > self._skim_until or not count:
            return None
        if self._message.stream:
            return self._skim_arguments(tokens, self._message.stream)
        rest = self._part_of_character
        if count > 1 or rest or (text := self._plain.get(tokens[0])) is None:
            try:
                if count == 1:
                    text, rest = _remembered_characters(rest, self._bytes[tokens[0]])
                elif count >= IDLE_RUN:  # a batch this long could hide a whole loop
                    return None
                else:
                    text, rest = _characters(rest, b"".join(itemgetter(*tokens)(self._bytes)))
            except (KeyError, UnicodeDecodeError):  # a token is special, `!`, not yet cached, or invalid UTF-8
                return None
        kind = self.streaming_as
        if kind is _REASONING:
            self._transcript.reasoning_tokens += count
        elif (not kind or self._json_answer) and tokens[-1] in self._blank and self._ends_in_run(tokens, text):
            return None
        self._part_of_character = rest
        self.position += count
        self._message.pieces.append(text)
        return text if kind else ""

    def _skim_arguments(self, tokens: Sequence[int], stream: ArgumentStream) -> str | None:
        try:
            pieces = itemgetter(*tokens)(self._plain) if len(tokens) > 1 else (self._plain[tokens[0]],)
        except KeyError:
            return None
        text = "".join(pieces)
        if len(pieces) >= IDLE_RUN or (tokens[-1] in self._blank and self._ends_in_run(tokens, text)):
            return None
        if self._part_of_character or not stream.add(text, pieces):
            return None
        self.position += len(tokens)
        self._message.pieces.append(text)
        return stream.release() if self.streaming_as else ""

    def _ends_in_run(self, tokens: Sequence[int], text: str) -> bool:
        """Whether the last token, which is white space, follows more white space and so counts towards a loop."""
        message = self._message
        before = text[-2:] if len(tokens) > 1 else message.pieces[-1] if message.pieces else ""
        return before[-2:].isspace() and message.ends_in_white_space(text[: -len(self._plain[tokens[-1]])])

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
            self._end_at_cut()
        elif not self._damage:
            self._add_bytes(b"", last=True)
            self._decide_body()
            self._close(None)
            self._require_response()
        return self._flush()

    def release_bangs(self) -> list[ParserEvent]:
        """Release the `!` tokens that were held back in case they grew into a loop."""
        self._add_held_bangs()
        return self._flush()

    def _flush(self) -> list[ParserEvent]:
        events, message = self._events.copy(), self._message
        self._events.clear()
        if self._damage and not self._is_halted:
            self._is_halted = True
            events.append(dataclasses.replace(self._damage, progress=self.progress))
        is_in_run = self._bang_run or self._idle_run
        if self._damage or is_in_run or self._maybe_quoted or message.interrupted or message.early_ending:
            self._skim_until = -1
        elif self.streaming_as:
            self._skim_until = _UNLIMITED
        elif message.stream:
            self._skim_until = message.body_start + (self._hold or 0)
        else:
            self._skim_until = _UNLIMITED if message.tool else -1
        if message.tool:
            self._skim_until = min(self._skim_until, self._next_look_in_call() - 1)
        return events

    def _note(self, fault: Fault, **about: Any) -> None:
        if fault.remedy is Remedy.RECOVER or self._damage:
            self._events.append(Noted(fault, self.position))
        else:
            self._damage = Halt(fault, self.position, _NOTHING_YET, **about)

    def _doubt(self, doubt: Doubt, tool: str = "", progress: Progress | None = None) -> None:
        if self._damage or self._turn.legacy or (doubt.kind is Kind.ANSWER and not self._json_answer):
            return
        self._note(doubt.cause)
        stream = self._message.stream if self.streaming_as is _CALL else None
        is_extra_brace = doubt.cause is Fault.TRAILING_BRACKETS and "}" in doubt.sign
        is_suspect = bool(stream and is_extra_brace and stream.may_have_sent_extra_brace())
        # Free text may begin with the rest of a name that a stray <|message|> cut in two.
        is_named = doubt.kind and not (self._is_in_free_form() and self._turn.tools.starts_another(tool))
        halt = Halt(Fault.IN_DOUBT, self.position, progress or self.progress, tool if is_named else "")
        self._events.append(Doubted(dataclasses.replace(halt, may_have_sent_damage=is_suspect, doubt=doubt)))

    def _end_at_cut(self) -> None:
        self.truncated = True
        self._decide_body()
        is_call = bool(self._message.split(self._turn.tools, ends_in_call=True)[0].tools)
        if self.streaming_as is not _CALL and not self._damage:
            self._conclude(Verdict() if self.streaming_as else judge_cut(self._message, self._turn))
        self._transcript.send_opening_as(Kind.PREAMBLE if is_call or self._last_remark else _REASONING)

    def _require_response(self) -> None:
        if self._damage or self._turn.answered or self._turn.called:
            return
        transcript = self._transcript
        is_only_message = transcript.opening and not self._has_read_past_opening
        if not (transcript.ends_in_remark and (is_only_message or self._stops_at_remark or self._last_remark)):
            self._note(Fault.NO_ANSWER)
        elif self._turn.owes_call:
            self._note(Fault.CALL_REQUIRED)
        else:
            self._note(Fault.WRONG_CHANNEL)
            if self._turn.tools:
                *earlier, remark = transcript.segments
                segments = (*earlier, dataclasses.replace(remark, stopped_turn=True))
                self._doubt(doubts.AT_A_REMARK, progress=Progress(segments, None, self.reasoning_tokens))
            transcript.send_opening_as(Kind.ANSWER)

    # Tokens to messages

    def _take(self, token: int) -> None:
        if self._message.is_undecided and token in MARKERS:
            self._add_held_bangs()
            self._decide_at(token)
        if self._damage:
            return
        if self._maybe_quoted or (token in quoting.FRAMING and self._may_quote()):
            self._maybe_quoted.append(token)
            is_quoted = quoting.is_quoted(self._maybe_quoted, self._vocabulary, is_free_form=self._is_in_free_form())
            if is_quoted is not None:
                self._settle(is_quoted)
        else:
            self._transcript.reasoning_tokens += self.counts_as_reasoning(token)
            self._advance(token)

    def _advance(self, token: int, *, is_quoted: bool = False) -> None:
        is_time_to_look = self._message.tool and self._next_look_in_call() == self.position + 1
        self.position += 1
        self._idle_run += 1
        self._read(token, is_quoted=is_quoted)
        if self._damage or self._turn.stopped or self._turn.legacy:
            self._idle_run = 0
        elif self._idle_run >= IDLE_RUN:
            self._end_idle_run()
        elif not (self._message.header or self.position % loops.LONGEST_HEADER):
            self._look_for_loop_in_header()
        elif is_time_to_look and not self._is_in_free_form() and loops.repeats_past_json(self._message.text):
            self._note_loop(had_begun=True)

    def _next_look_in_call(self) -> int:
        start = self._message.body_start
        return start + loops.next_look(self.position - start)

    def _decide_at(self, token: int) -> None:
        """At a framing token, decide whether the undecided body was really more of the header.

        If it reads like header text and the token belongs in a header, the earlier <|message|> was a stray.
        """
        message, header = self._message, self._message.header
        if self._damage or not (header and message.is_undecided):
            return
        is_lacking = {MESSAGE: True, CHANNEL: not header.channel, CONSTRAIN: CONSTRAIN_CHAR not in header.text}
        if is_lacking.get(token) and self._may_continue_header(message.text + " "):
            self._return_to_header()
        else:
            self._decide_body()

    def _may_quote(self) -> bool:
        if self.streaming_as in (None, _CALL):
            is_in_body = bool(self._message.header) and not self._turn.stopped
            return is_in_body and (self._is_in_free_form() or self._message.is_in_json_string())
        return self.streaming_as is Kind.ANSWER

    def _is_in_free_form(self) -> bool:
        return self._turn.tools[self._message.tool].takes_text and not self._turn.legacy

    def _settle(self, is_quoted: bool) -> None:
        (first, *rest), self._maybe_quoted = self._maybe_quoted, []
        self._advance(first, is_quoted=is_quoted)
        for token in rest:
            self._take(token)

    def _read(self, token: int, *, is_quoted: bool = False) -> None:
        if token == BANG:
            # A `!` is held back until its run ends, so that no part of a loop is sent.
            self._bang_run += 1
            self._held_bangs += 1
            if self._bang_run >= loops.BANG_RUN and not self._turn.stopped:
                self._note_loop(had_begun=not self._message.is_between_messages)
            return
        self._add_held_bangs()
        self._bang_run = 0
        if is_ordinary(token):
            return self._add_bytes(self._vocabulary.bytes_of(token))
        self._add_bytes(b"", last=True)
        if is_quoted:
            self._quote(MARKERS[token])
        elif not self._damage:
            self._read_special(token)
        return None

    def _quote(self, marker: str) -> None:
        """Keep a framing token as text in the body.

        A call or a streaming answer raises its doubt at once, before the client is sent the token.
        """
        message = self._message
        self._note(Fault.QUOTED_TOKEN)
        if not message.first_quoted and (kind := _CALL if message.tool else self.streaming_as):
            self._doubt(doubts.of_quotation(marker, kind), message.tool)
        message.first_quoted = message.first_quoted or marker
        self._add_bytes(marker.encode())

    def _end_idle_run(self) -> None:
        message, self._idle_run = self._message, 0
        if message.is_undecided and not message.has_stray:
            self._decide_body()
            if self._says_something(is_in_run=True):
                return
        is_answer = self.streaming_as is Kind.ANSWER
        if self._damage or loops.keeps_white_space(message, self._turn.tools, is_answer=is_answer):
            return
        if is_answer and self._json_answer:  # white space left in the prompt seeds the next loop
            message.pieces = [message.text.rstrip()]
        self._note_loop(had_begun=message.split(self._turn.tools, ends_in_call=False)[0].has_recipient)

    def _look_for_loop_in_header(self) -> None:
        message, tools = self._message, self._turn.tools
        if not message.repeats_in_body and (phrase := loops.repeated_phrase(message)):
            message.repeats_in_body = loops.is_in_body(message, phrase, tools)
            if not message.repeats_in_body:
                self._note_loop(had_begun=message.split(tools, ends_in_call=False)[0].has_recipient)

    def _note_loop(self, *, had_begun: bool) -> None:
        message, tools = self._message, self._turn.tools
        header, _ = message.split(tools, ends_in_call=False)
        # A name that a loop broke into may be only the start of another.
        is_named = (message.header or header.has_content_type) and not recipient_fault(header, tools)
        self._note(Fault.TOKEN_LOOP, tool=min(header.tools) if is_named else "", had_begun=had_begun)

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
            if not (self._damage or self._message.header):
                self._message.has_framing = True
                self._message.pieces.append(CHANNEL_CHAR if token == CHANNEL else CONSTRAIN_CHAR)
        elif token == MESSAGE and not message.header:
            self._open_body()
        else:
            self._note(Fault.STRAY_TOKENS)
            message.has_stray = bool(message.header)
            message.interrupted = message.has_brace or bool(message.header and message.pieces)

    def _open_body(self) -> None:
        turn, before = self._turn, self._message
        header = read_header(before.text, turn.tools, first=before.first)
        self._message = message = OpenMessage(before.first, before.started, True, header, before.pieces)
        message.body_start = self.position
        if turn.stopped or header.author is not Author.ASSISTANT:
            return
        if not (message.first or message.started):
            self._note(Fault.MISSING_START)
        if not header.regular:
            self._note(Fault.IRREGULAR_HEADER)
        is_call_like = header.has_recipient or (header.tools and header.channel != FINAL)
        if header.channel and not is_call_like and not (header.channel == COMMENTARY and header.has_content_type):
            message.kind = turn.kinds[header.channel]
        if header.has_recipient and _is_settled_call(header, turn.tools):
            self._begin_call(header)
        elif header.channel == FINAL and turn.owes_call and not header.has_recipient:
            self._transcript.send_opening_as(_REASONING)
            self._note(Fault.CALL_REQUIRED)
        else:
            message.is_undecided = True

    def _may_continue_header(self, body: str) -> bool:
        header = self._message.header
        return header is not None and header_fragments.may_continue_header(header, body)

    def _return_to_header(self) -> None:
        self._note(Fault.STRAY_TOKENS)
        self._message = self._message.without_message_token()

    def _decide_body(self) -> None:
        """Once the body is not blank, decide whether to stream it, hold it, read it as more header, or halt."""
        message, header = self._message, self._message.header
        if self._damage or not (header and message.is_undecided and (body := message.text).strip()):
            return
        if not header.has_recipient and self._last_remark.startswith(body.strip()):
            return  # the model may only be repeating the remark at which it stopped
        message.is_undecided = False
        if header_fragments.completes_header_word(header, body):
            self._return_to_header()
        elif header.has_recipient:
            self._begin_call(header)
        elif header.channel == COMMENTARY and (
            "{" in body or header_fragments.is_header_fragment(body, self._turn.tools)
        ):
            message.kind = None
        elif message.kind and not self._transcript.would_hold(message.kind):
            self.streaming_as, self._idle_run = message.kind, 0
            self._transcript.begin(message.kind, body)

    def _begin_call(self, header: Header) -> None:
        message, tools = self._message, self._turn.tools
        if self._turn.allows_no_more_calls:
            return
        if fault := recipient_fault(header, tools):
            self._note(fault, detail=header.unknown_tool)
            return
        (message.tool,), self._idle_run = header.tools, 0
        tool, stream = tools[message.tool], ArgumentStream(self._trail)
        may_stream = self._hold is not None and not (tool.strict or tool.takes_text or header.holds_arguments)
        if may_stream and stream.add(message.text, message.pieces):
            message.stream = stream

    # Bytes to text

    def _add_held_bangs(self) -> None:
        count, self._held_bangs = self._held_bangs, 0
        for _ in range(count):
            self._add_bytes(b"!")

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
            if message.early_ending and not text.lstrip().startswith("{"):
                self._close(None)
                return
            message.early_ending = None
            message.garbled |= message.interrupted
            message.has_brace |= "{" in text
        is_in_run = text.isspace() and message.ends_in_white_space()
        if self._says_something(is_in_run=is_in_run):
            self._idle_run = 0
        message.pieces.append(text)
        if message.stream:
            self._add_arguments(text, message.stream, is_in_run=is_in_run)
        elif self.streaming_as:
            message.interrupted = False
            self._events.append(Text(self.streaming_as, text))
        elif message.is_undecided and not text.isspace() and not self._may_continue_header(message.text):
            self._decide_body()

    def _says_something(self, *, is_in_run: bool) -> bool:
        """Whether new text is real output, which resets the count of idle tokens.

        `is_in_run` marks white space that follows white space. The first words of a held message do not count, since
        they may be header text or junk.
        """
        message, kind = self._message, self.streaming_as
        if is_in_run:
            return kind is _REASONING or (kind not in (None, _CALL) and not self._json_answer)
        return bool(kind or message.tool) or len(message.pieces) > loops.LONGEST_HEADER

    def _add_arguments(self, text: str, stream: ArgumentStream, *, is_in_run: bool) -> None:
        message = self._message
        is_sound = not message.garbled and stream.add(text, [text])
        is_long = stream.is_open and self.position > message.body_start + (self._hold or 0)
        if not is_sound and self.streaming_as:
            self._break_off_call(stream, text)
        elif not is_sound:
            message.stream = None  # the client has none of the call, so it is judged whole at its end
        elif is_in_run and not (stream.is_in_string or self._turn.legacy):
            return  # this white space may start a loop, so it must not push held text out to the client
        elif (self.streaming_as or is_long) and (sendable := stream.release()):
            if not self.streaming_as:
                self._transcript.send_opening_as(Kind.PREAMBLE)
                self.streaming_as = _CALL
                self._events.append(CallStart(message.tool))
            self._events.append(Text(_CALL, sendable))

    def _break_off_call(self, stream: ArgumentStream, breaking_text: str) -> None:
        legacy = self._turn.legacy
        is_suspect = not self._message.garbled and stream.may_have_sent_the_damage(breaking_text, legacy=legacy)
        self._note(Fault.INVALID_ARGUMENTS, tool=self._message.tool, may_have_sent_damage=is_suspect)

    # Messages to segments

    def _close(self, ending: int | None) -> None:
        message = self._message
        if self._damage or (message.is_between_messages and not message.pieces):
            return
        verdict = judge(message, message.early_ending or ending, self._turn)
        may_be_stray = ending in (END, START) and not self._turn.stopped
        if may_be_stray and Fault.MISSING_ARGUMENTS in verdict.faults:
            self._note(Fault.STRAY_TOKENS)
            message.early_ending = ending
        elif self.streaming_as is _CALL and message.stream and not verdict.kind:
            self._break_off_call(message.stream, "")
        else:
            self._conclude(verdict)

    def _conclude(self, verdict: Verdict) -> None:
        message, kind, tool = self._message, verdict.kind or self.streaming_as, verdict.tool
        text = message.text if self.streaming_as and kind is not _CALL else verdict.text
        segment = Segment(kind or _CALL, text, self.position - self._kept_until, tool, self.streaming_as is _CALL)
        for fault in verdict.faults:
            bad_call = segment if verdict.is_finished_call else None
            self._note(fault, tool=tool, had_begun=verdict.began_call, bad_call=bad_call, detail=verdict.unknown_tool)
        for doubt in verdict.doubts:
            self._doubt(doubt, tool)
        self._stops_at_remark |= verdict.stops_at_remark
        if kind in (Kind.PREAMBLE, Kind.ANSWER) and not self.streaming_as and text.strip() == self._last_remark:
            kind = None  # the text repeats a remark that the turn already has
        self._has_read_past_opening |= bool(self._transcript.opening and message.has_framing)
        self._turn.has_dropped_message |= not (kind or message.is_between_messages)
        if kind:
            self._kept_until, self._idle_run = self.position, 0
            self._turn.called |= kind is _CALL
            self._turn.answered |= kind is Kind.ANSWER
            if self.streaming_as:
                self._transcript.add_streamed(segment)
            else:
                self._transcript.add_held(segment, message.pieces)
        self._message, self.streaming_as = OpenMessage(), None
