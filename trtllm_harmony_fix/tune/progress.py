"""Says what a tuning is doing, and how long it has to go."""

import statistics
from collections.abc import Sequence

import click

from .record import Trial

_GUESSED_START_SECONDS = 480.0  # what others report for gpt-oss-120b on a Spark
_GUESSED_ROUND_SECONDS = 180.0
_SECONDS_BETWEEN_LINES = 60.0


class TuningProgress:
    def __init__(self, trials: Sequence[Trial], rounds: int) -> None:
        self._trials, self._rounds = trials, rounds
        self._next_line_at = 0.0

    def starting(self, trial: Trial, seconds: float) -> None:
        if seconds == 0 or seconds >= self._next_line_at:
            self._next_line_at = seconds + _SECONDS_BETWEEN_LINES
            doing = f"starting, {seconds / 60:.0f} min so far" if seconds else "starting"
            self._say(trial, doing, max(0.0, self._start_seconds() - seconds) + self._round_seconds())

    def warming_up(self, trial: Trial) -> None:
        self._say(trial, "warming up", self._round_seconds())

    def measuring(self, trial: Trial) -> None:
        self._say(trial, f"round {len(trial.rounds) + 1} of {self._rounds}", 0)

    def _say(self, trial: Trial, doing: str, seconds_before_its_rounds: float) -> None:
        index = next(index for index, one in enumerate(self._trials) if one is trial)
        to_do = [max(0, self._rounds - len(one.rounds)) for one in self._trials[index:]]
        later_starts = sum(map(bool, to_do[1:]))
        seconds = seconds_before_its_rounds + sum(to_do) * self._round_seconds()
        # Each later start also has a warm-up round.
        seconds += later_starts * (self._start_seconds() + self._round_seconds())
        hours, minutes = divmod(max(1, round(seconds / 60)), 60)
        left = f"{hours} h {minutes} min" if hours else f"{minutes} min"
        click.echo(f"[{index + 1}/{len(self._trials)}] {trial.label}: {doing}. About {left} left.", err=True)

    def _start_seconds(self) -> float:
        known = [trial.start_seconds for trial in self._trials if trial.start_seconds]
        return min(known, default=_GUESSED_START_SECONDS)  # the first start may have had a download in it

    def _round_seconds(self) -> float:
        known = [one.seconds for trial in self._trials for one in trial.rounds]
        return statistics.fmean(known) if known else _GUESSED_ROUND_SECONDS
