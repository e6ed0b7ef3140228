"""Detects reasoning that repeats itself exactly, for longer than a model would on purpose."""

import dataclasses
import re
from typing import NamedTuple

from ..harmony.events import Kind, Progress

CHECK_EVERY = 64  # tokens; fixed positions make the verdict the same for any batching
MIN_REPEATS = 4
MAX_PERIOD = 4000
_SAMPLE = 200  # the last this many characters are looked for earlier in the text, to find the period
_WORD = re.compile(r"[a-z]{2}[ .?]|[a-z], [a-z]+ |[^\W\x00-\x7f][^\W\x00-\x7f]")
_LAYOUT = re.compile(r"[|\t\[\]{}<>=_/\\;]")


class LoopLimits(NamedTuple):
    """How many characters of exact repetition count as a loop, in prose and in data.

    The limit for data is higher, because a grid, a table or a sequence repeats by nature, and the model ends it when it
    has enough.
    """

    prose: int
    data: int


LOOP_LIMITS = LoopLimits(prose=7_000, data=50_000)


class RepetitionWatch:
    def __init__(self, limits: LoopLimits, earlier: str = "") -> None:
        self.pieces = [earlier]
        self._limits = limits

    def repeated_characters(self) -> int:
        """The number of characters at the end of the text that only repeat earlier ones, or 0 if there is no loop."""
        tail = "".join(self.pieces)[-max(self._limits.data, MAX_PERIOD * MIN_REPEATS) - MAX_PERIOD :]
        self.pieces[:] = [tail]
        if len(tail) < self._limits.prose:
            return 0
        earlier = tail.rfind(tail[-_SAMPLE:], max(0, len(tail) - _SAMPLE - MAX_PERIOD), len(tail) - 1)
        if earlier < 0:
            return 0
        period = len(tail) - _SAMPLE - earlier
        is_prose = _WORD.search(tail, earlier) and not _LAYOUT.search(tail, earlier)
        span = max(self._limits.prose if is_prose else self._limits.data, period * MIN_REPEATS)
        if span > len(tail) or tail[-span:-period] != tail[period - span :]:
            return 0
        while span < len(tail) and tail[-span - 1] == tail[period - span - 1]:
            span += 1
        return span - period


def without_repeats(progress: Progress, excess: int) -> Progress:
    """Remove `excess` characters from the end of the reasoning."""
    segments = list(progress.messages)
    for index, segment in reversed(list(enumerate(segments))):
        if segment.kind is Kind.REASONING and excess > 0:
            segments[index] = dataclasses.replace(segment, text=segment.text[:-excess])
            excess -= len(segment.text) + len("\n")
    return Progress(tuple(segments), None, progress.reasoning_tokens)
