"""A trial's figures, each with its 95% interval over the rounds."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..check.classify import UNSUPPORTED
from ..check.results import summarise, timed, writing_speed
from .record import Round, Trial

MIN_ROUNDS = 2
# Student's t for 95%, by degrees of freedom. Between two entries, the wider one is taken.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 8: 2.31, 9: 2.26, 14: 2.14, 19: 2.09, 29: 2.05}


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def estimate(values: Iterable[float | None]) -> Estimate | None:
    known = [value for value in values if value is not None]
    if len(known) < MIN_ROUNDS:
        return None
    t = _T[max(freedom for freedom in _T if freedom < len(known))]
    mean, margin = statistics.fmean(known), t * statistics.stdev(known) / math.sqrt(len(known))
    return Estimate(mean, max(0.0, mean - margin), mean + margin)


@dataclass(frozen=True)
class Figures:
    trial: Trial
    first_token_seconds: Estimate | None
    tokens_per_second: Estimate | None  # after the first token
    round_seconds: Estimate | None
    reply_seconds: Estimate | None  # for a reply of a given length, so that saying less is not taken for speed
    acceptance: dict[int, Estimate | None]  # the share of steps that accepted each draft position
    judged: int
    damaged: int  # replies with a fault, and turns that the server recovered or resumed
    refused: frozenset[str]  # the names of the requests that the server refused as unsupported

    @classmethod
    def of(cls, trial: Trial, reply_tokens: float) -> "Figures":
        rounds, results = trial.rounds, trial.results()
        summary = summarise(results.replies)
        return cls(
            trial,
            first_token_seconds=estimate(map(_first_token_seconds, rounds)),
            tokens_per_second=estimate(writing_speed(one.results.replies) for one in rounds),
            round_seconds=estimate(one.seconds for one in rounds),
            reply_seconds=estimate(_reply_seconds(one, reply_tokens) for one in rounds),
            acceptance={
                position: estimate(one.accepted.get(position, 0) / one.draft_steps for one in rounds if one.draft_steps)
                for position in range(1, trial.draft_length + 1)
            },
            judged=summary["judged"],
            damaged=min(summary["judged"], summary["faults"] + sum((results.repairs or {}).values())),
            refused=frozenset(reply.scenario for reply in results.replies if reply.reply_class == UNSUPPORTED),
        )

    @property
    def damage_rate(self) -> float:
        return self.damaged / self.judged if self.judged else 0.0


def figures_of(trials: Iterable[Trial]) -> list[Figures]:
    """The figures of each trial that was measured.

    All are compared at the mean reply length of the first, which is the trial without speculation unless that failed.
    """
    measured = [trial for trial in trials if trial.rounds and not trial.failure]
    timings = timed(measured[0].results().replies) if measured else []
    reply_tokens = statistics.fmean(timing.tokens_written for timing in timings) if timings else 0
    return [Figures.of(trial, reply_tokens) for trial in measured]


def _first_token_seconds(one: Round) -> float | None:
    timings = timed(one.results.replies)
    return statistics.fmean(timing.reading_seconds for timing in timings) if timings else None


def _reply_seconds(one: Round, reply_tokens: float) -> float | None:
    waiting, speed = _first_token_seconds(one), writing_speed(one.results.replies)
    if waiting is None:
        return None
    return waiting + reply_tokens / speed if speed else waiting
