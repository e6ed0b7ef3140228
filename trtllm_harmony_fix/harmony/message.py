"""The message that the parser is in the middle of."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .argument_stream import ArgumentStream
from .events import Kind
from .header import Header, split_message
from .json_prefix import JsonPrefix
from .tools import ToolSet


@dataclass
class OpenMessage:
    """A message that has not ended. `pieces` holds the header's text until <|message|>, and then the body's."""

    first: bool = False  # the turn's first message, whose role the prompt has given
    started: bool = False  # the message began with <|start|>
    has_framing: bool = False  # the message has had a <|channel|>, <|constrain|> or <|message|>
    header: Header | None = None
    header_pieces: Sequence[str] = ()
    pieces: list[str] = field(default_factory=list)
    is_undecided: bool = False  # the body so far may be the rest of a header that a stray <|message|> cut in two
    kind: Kind | None = None  # set if the body is prose that may be streamed
    tool: str = ""  # the tool that the header addresses, if the recipient has no fault
    stream: ArgumentStream | None = None  # set while the call's arguments may be streamed
    body_start: int = 0  # the token position in the turn at which the body starts
    early_ending: int | None = None  # a token that ended a call before its arguments; a stray if they follow
    has_brace: bool = False
    first_quoted: str = ""  # the first framing token that was kept as its text
    repeats_in_body: bool = False  # there is no <|message|>, but the repeated phrase lies in the body
    has_stray: bool = False  # a special token was dropped after <|message|>
    interrupted: bool = False  # a stray special token came after some of the body
    garbled: bool = False  # the body is not quite what the model meant to write
    _json: JsonPrefix = field(default_factory=JsonPrefix)
    _scanned: int | None = 0  # how many pieces `_json` has read; None once the text is not valid JSON

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def is_between_messages(self) -> bool:
        """Whether the message shows no sign of a header, and so may be only stray tokens."""
        return not (self.first or self.started or self.has_framing)

    def ends_in_white_space(self, more: str = "") -> bool:
        """Whether the text, followed by `more`, ends in white space.

        The last two characters are tested, so that a single space between words does not begin a run.
        """
        return ("".join(self.pieces[-2:]) + more)[-2:].isspace()

    def is_in_json_string(self) -> bool:
        if self._scanned is not None:
            is_sound = self._json.extend("".join(self.pieces[self._scanned :]))
            self._scanned = len(self.pieces) if is_sound else None
        return self._scanned is not None and self._json.is_in_string

    def without_message_token(self) -> "OpenMessage":
        """The same message, as if its <|message|> had not come."""
        pieces = [*self.header_pieces, *self.pieces]
        return OpenMessage(
            self.first, self.started, True, pieces=pieces, has_brace=self.has_brace, garbled=self.garbled
        )

    def split(self, offered: ToolSet, *, ends_in_call: bool, as_prose: bool = False) -> tuple[Header, str]:
        if self.header:
            return self.header, self.text
        return split_message(
            self.pieces, offered, first=self.first, started=self.started, ends_in_call=ends_in_call, as_prose=as_prose
        )

    def only_mentions_tool(self, header: Header) -> bool:
        """Whether the apparent recipient may be a mere mention: it has no `to=` before it, and no <|message|> after."""
        return header.has_recipient and not self.header and "to=" not in header.text
