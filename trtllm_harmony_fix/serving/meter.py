"""Measures one request: its tokens and its times, for the reply, the metrics and the log."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from ..turn.runner import Turn
from .backend import Job


class TurnTimes(NamedTuple):
    """A turn's times in seconds.

    `to_first_token` is None until there is a token, and `per_output_token` until a later step has brought another.
    """

    to_first_token: float | None
    per_output_token: float | None
    total: float


class Meter:
    def __init__(self, started: float, prompt_tokens: int, job: Job, turns: Sequence[Turn]) -> None:
        """`started` is when the body had arrived, by `time.monotonic`."""
        self.prompt_tokens, self.turns, self.values_in_force = prompt_tokens, turns, job.values_in_force
        self._started, self._job = started, job
        self._first_step: dict[int, float] = {}  # by choice
        self._last_step: dict[int, float] = {}

    @property
    def cached_tokens(self) -> int:
        return min(self._job.cached_tokens, self.prompt_tokens)

    @property
    def completion_tokens(self) -> int:
        return sum(turn.tokens for turn in self.turns)

    def note_step(self, choice: int) -> None:
        self._last_step[choice] = now = time.monotonic()
        self._first_step.setdefault(choice, now)

    def times_of(self, choice: int) -> TurnTimes:
        total = time.monotonic() - self._started
        if (first := self._first_step.get(choice)) is None:
            return TurnTimes(None, None, total)
        writing, later_tokens = self._last_step[choice] - first, self.turns[choice].tokens - 1
        return TurnTimes(first - self._started, writing / later_tokens if writing and later_tokens > 0 else None, total)

    def timings(self, completion_tokens: int) -> dict[str, float]:
        """The reply's `timings`, under llama.cpp's keys, which chat interfaces read."""
        first = min(self._first_step.values(), default=self._started)
        last = max(self._last_step.values(), default=first)
        timings = {
            "cache_n": self.cached_tokens,
            **_phase("prompt", self.prompt_tokens - self.cached_tokens, first - self._started),
            **_phase("predicted", completion_tokens, last - first),
        }
        if drafts := self._job.drafts:
            timings |= {"draft_n": drafts.proposed, "draft_n_accepted": drafts.accepted}
        return timings


def _phase(name: str, tokens: int, seconds: float) -> dict[str, float]:
    milliseconds = round(1000 * seconds, 3)
    return {
        f"{name}_n": tokens,
        f"{name}_ms": milliseconds,
        f"{name}_per_token_ms": milliseconds / tokens if tokens else 0.0,
        f"{name}_per_second": 1000 * tokens / milliseconds if milliseconds else 0.0,
    }
