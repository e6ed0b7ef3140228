"""The messages that a turn has kept, and the events that give them out."""

import dataclasses
import sys
from collections.abc import Sequence

from .events import Kind, ParserEvent, Progress, Segment, Text


class Transcript:
    """Records a turn's messages, and queues the events that send them.

    Commentary that opens a turn is held back in `opening`, because the model sometimes reasons there. What follows it
    shows whether it is reasoning, a preamble or the answer.
    """

    def __init__(self, start: Progress, reasoning_budget: int | None) -> None:
        self.events: list[ParserEvent] = []
        self.reasoning_tokens = start.reasoning_tokens
        self.opening = next((segment for segment in start.segments if segment.held_pieces), None)
        self._segments = [] if self.opening else list(start.segments)
        self._budget = sys.maxsize if reasoning_budget is None else reasoning_budget
        self._last_kind: dict[bool, Kind] = {}  # the last kind sent as reasoning (key True) and as content (key False)
        for segment in start.messages:
            if not (segment.tool or segment.held_pieces):
                self._last_kind[segment.kind is Kind.REASONING] = segment.kind

    @property
    def segments(self) -> tuple[Segment, ...]:
        return (self.opening,) if self.opening else tuple(self._segments)

    @property
    def ends_in_reasoning(self) -> bool:
        return bool(self._segments) and self._segments[-1].kind is Kind.REASONING

    @property
    def ends_in_remark(self) -> bool:
        return bool(self.opening) or (bool(self._segments) and self._segments[-1].kind is Kind.PREAMBLE)

    def would_hold(self, kind: Kind) -> bool:
        return kind is Kind.PREAMBLE and not (self._segments or self.opening)

    def begin(self, kind: Kind, text: str) -> None:
        """Send the start of a message, after a newline if the same field of the reply already has text."""
        self.send_opening_as(Kind.REASONING)
        if earlier := self._last_kind.get(kind is Kind.REASONING):
            self.events.append(Text(earlier, "\n", is_separator=True))
        self._last_kind[kind is Kind.REASONING] = kind
        self.events.append(Text(kind, text))

    def add_streamed(self, segment: Segment) -> None:
        self._segments.append(segment)
        self.events.append(segment)

    def add_held(self, segment: Segment, pieces: Sequence[str]) -> None:
        """Add a message that was held until it ended. The last of `pieces` are the segment's text, token by token."""
        if self.would_hold(segment.kind):
            self.opening = dataclasses.replace(segment, held_pieces=tuple(pieces))
        else:
            self.send_opening_as(Kind.PREAMBLE if segment.kind is Kind.CALL else Kind.REASONING)
            self._send(segment, pieces)

    def send_opening_as(self, kind: Kind) -> None:
        opening, self.opening = self.opening, None
        if opening:
            self._send(Segment(kind, opening.text, opening.tokens), opening.held_pieces)

    def _send(self, segment: Segment, pieces: Sequence[str]) -> None:
        if segment.kind is Kind.REASONING:
            room = self._budget - self.reasoning_tokens  # below 0 if the budget could not be enforced
            text, tokens = _first_tokens(pieces, segment.text, room if room >= 0 else sys.maxsize)
            self.reasoning_tokens += tokens
            segment = dataclasses.replace(segment, text=text)
        if segment.text and segment.kind is not Kind.CALL:
            self.begin(segment.kind, segment.text)
        self.add_streamed(segment)


def _first_tokens(pieces: Sequence[str], body: str, limit: int) -> tuple[str, int]:
    """Cut a held body to its first `limit` tokens. Returns the text that is left, and its number of tokens."""
    sizes, covered = [], 0
    for piece in reversed(pieces):
        if covered >= len(body):
            break
        sizes.append(len(piece))
        covered += len(piece)
    excess = max(0, len(sizes) - limit)
    return body[: max(0, len(body) - sum(sizes[:excess]))], len(sizes) - excess
