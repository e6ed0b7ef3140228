"""The parser for callers that never pass the stop token, and never say that the turn has ended."""

from collections.abc import Sequence

from . import header_fragments
from .events import Kind, ParserEvent
from .header import ANALYSIS, COMMENTARY, FINAL
from .parser import Parser
from .tokens import CHANNEL, END, START, STOP_TOKENS, Vocabulary
from .tools import ToolSet


class _ObjectScanner:
    """Sees where the first JSON object of a growing text closes, reading each character once."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False

    def closes_in(self, text: str) -> bool:
        for character in text:
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == "{":
                self._depth += 1
            elif self._depth and character == '"':
                self._in_string = True
            elif self._depth and character == "}":
                self._depth -= 1
                if not self._depth:
                    return True
        return False


class EagerParser(Parser):
    """A parser that releases a call as soon as its JSON object closes.

    Unlike Parser, it holds back neither `!` tokens nor the first word of an answer, since no later token may come to
    release them.
    """

    def __init__(self, vocabulary: Vocabulary, tools: ToolSet) -> None:
        super().__init__(vocabulary, tools)
        self._scanner: _ObjectScanner | None = _ObjectScanner()
        self._released = False  # the current message's call has been released, so the rest of it is ignored

    def feed(self, tokens: Sequence[int]) -> list[ParserEvent]:
        for token in tokens:
            self._take(token)
        return self.release_bangs()

    def _may_continue_header(self, body: str) -> bool:
        header = self._message.header
        if not header or (header.channel in (ANALYSIS, FINAL) and not header.has_recipient):
            return False
        return header_fragments.may_continue_header(header, body, allows_junk=header.has_recipient)

    def _add_text(self, text: str) -> None:
        if self._released:
            return
        super()._add_text(text)
        if self._scanner and not self.streaming_as and self._scanner.closes_in(text):
            self._scanner = None
            header, _ = self._message.split(self._turn.tools, ends_in_call=False)
            is_addressed = header.has_recipient and (
                header.has_content_type or not self._message.only_mentions_tool(header)
            )
            if is_addressed or (header.channel == COMMENTARY and header.has_content_type and self._turn.tools):
                self._close(None)
                self._released = True

    def _read_special(self, token: int) -> None:
        if not (self._released and token == END):
            super()._read_special(token)
        if token in STOP_TOKENS:
            self._transcript.send_opening_as(Kind.ANSWER)
        if token in (END, START, CHANNEL, *STOP_TOKENS):
            self._scanner, self._released = _ObjectScanner(), False
