"""The message that the parser is in the middle of."""

from dataclasses import dataclass, field

from .events import Kind
from .header import ANALYSIS, COMMENTARY, FINAL, Header, split_message
from .json_prefix import JsonPrefix
from .tools import ToolSet


@dataclass
class OpenMessage:
    """`pieces` is its header until <|message|>, and its body from then on."""

    first: bool = False  # the prompt has given its role
    started: bool = False  # by <|start|>
    has_framing: bool = False  # by <|channel|>, <|constrain|> or <|message|>
    header: Header | None = None
    pieces: list[str] = field(default_factory=list)
    may_stream_as: Kind | None = None  # until its first visible character decides
    tool: str = ""  # the one that its header soundly addresses
    streams_after: int | None = None  # the position past which it is a long call
    json: JsonPrefix = field(default_factory=JsonPrefix)
    has_brace: bool = False
    interrupted: bool = False  # a stray special token came after some of the body
    garbled: bool = False  # the body is not quite what the model meant to write
    _scanned: int | None = 0  # how many pieces `json` has read; None once it has refused one

    @property
    def is_between_messages(self) -> bool:
        """It shows no sign of a header, so it may be only stray tokens."""
        return not (self.first or self.started or self.has_framing)

    def scan(self) -> bool:
        """Bring `json` up to date with a held body. False once that can no longer become a JSON object."""
        if self._scanned is not None:
            is_sound = self.json.extend("".join(self.pieces[self._scanned :]))
            self._scanned = len(self.pieces) if is_sound else None
        return self._scanned is not None

    def is_in_json_string(self, streaming_as: Kind | None) -> bool:
        return bool(streaming_as or self.scan()) and self.json.is_in_string

    def split(self, offered: ToolSet, *, ends_in_call: bool) -> tuple[Header, str]:
        if self.header:
            return self.header, "".join(self.pieces)
        return split_message(self.pieces, offered, first=self.first, started=self.started, ends_in_call=ends_in_call)

    def is_broken_off_header(self, header: Header, body: str) -> bool:
        """What passes for its body is only the start of a header's word, such as "comment" or "to"."""
        if self.header or self.is_between_messages or header.channel == FINAL or not (self.has_framing or self.started):
            return False
        return any(word.startswith(body.strip()) for word in (ANALYSIS, COMMENTARY, FINAL, "assistant", "to"))

    def first_tokens(self, body: str, limit: int) -> tuple[str, int]:
        """Cut a held body to `limit` tokens, and count them. Each piece of a held message is one token."""
        sizes, covered = [], 0
        for piece in reversed(self.pieces):
            if covered >= len(body):
                break
            sizes.append(len(piece))
            covered += len(piece)
        excess = max(0, len(sizes) - limit)
        return body[: max(0, len(body) - sum(sizes[:excess]))], len(sizes) - excess
