"""The message that the decoder is in the middle of."""

from dataclasses import dataclass, field

from .header import ANALYSIS, COMMENTARY, FINAL, Header, split_message
from .tools import Offer
from .transcript import Kind


@dataclass
class Message:
    """`pieces` is its header until <|message|>, and its body from then on."""

    first: bool = False  # the prompt has given its role
    started: bool = False  # by <|start|>
    marked: bool = False  # by <|channel|>, <|constrain|> or <|message|>
    header: Header | None = None
    pieces: list[str] = field(default_factory=list)
    may_stream_as: Kind | None = None  # until its first visible character decides
    streaming_as: Kind | None = None
    has_brace: bool = False
    interrupted: bool = False  # a stray special token came after some of the body
    garbled: bool = False  # the body is not quite what the model meant to write

    @property
    def is_gap(self) -> bool:
        """So far it is only what came after the last message, with no sign of a header."""
        return not (self.first or self.started or self.marked)

    @property
    def is_mid_body(self) -> bool:
        """More text can change nothing but its length."""
        is_held = bool(self.header or self.has_brace) and not (self.may_stream_as or self.interrupted)
        return is_held or self.streaming_as is not None

    def split(self, offer: Offer, *, ends_in_call: bool) -> tuple[Header, str]:
        if self.header:
            return self.header, "".join(self.pieces)
        return split_message(self.pieces, offer, first=self.first, started=self.started, ends_in_call=ends_in_call)

    def is_broken_off_header(self, header: Header, body: str) -> bool:
        """What passes for its body is only the start of a header's word, such as "comment" or "to"."""
        if self.header or self.is_gap or header.channel == FINAL or not (self.marked or self.started):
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
