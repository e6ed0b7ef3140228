"""Chooses the winner, and says why in plain words."""

from collections.abc import Sequence
from typing import NamedTuple

from .measures import Estimate, Figures, figures_of
from .record import Trial

# Rounds within one start cannot show how much two starts differ, so a smaller difference counts as noise.
MIN_DIFFERENCE = 0.03


class TuningVerdict(NamedTuple):
    winner: int | None  # a draft length, or None if the baseline without speculation could not be timed
    headline: str
    reasons: list[str]  # one for each other trial


def verdict_on(trials: Sequence[Trial]) -> TuningVerdict:
    failures = [f"{trial.label.capitalize()} was skipped: {trial.failure}" for trial in trials if trial.failure]
    figures = figures_of(trials)
    if not (figures and figures[0].trial.draft_length == 0 and (base_time := figures[0].reply_seconds)):
        return TuningVerdict(None, "No verdict: the server could not be timed without speculation.", failures)
    baseline, *others = figures
    reasons = [_reason(one, baseline, base_time) for one in others] + failures
    times = [(one.reply_seconds, one) for one in others if one.reply_seconds and not one.trial.unrepaired]
    faster = [(time, one) for time, one in times if _is_faster(time, base_time)]
    sound = {one.trial.draft_length: time for time, one in faster if not _objection(one, baseline)}
    if sound:
        best = min(sound, key=lambda length: sound[length].mean)
        headline = (
            f"Draft length {best} wins: a reply takes {_change(sound[best], base_time)} than with no speculation."
        )
        if ties := [str(length) for length in sound if length != best and not _is_faster(sound[best], sound[length])]:
            headline += f" Within the noise of it: {', '.join(ties)}."
        return TuningVerdict(best, headline, reasons)
    if not times:
        why = "no draft length could be measured"
    elif faster:
        why = "each length that is faster also does worse"
    elif all(_is_faster(base_time, time) for time, _ in times):
        why = "speculation is slower"
    elif any(time.mean < base_time.mean * (1 - MIN_DIFFERENCE) for time, _ in times):
        why = "there is no difference beyond the noise. More rounds, with --repeat, may show one"
    else:
        why = "there is no difference in favour of any length"
    return TuningVerdict(0, f"No speculation wins: {why}.", reasons)


def _is_faster(one: Estimate, other: Estimate) -> bool:
    return one.high < other.low and one.mean < other.mean * (1 - MIN_DIFFERENCE)


def _objection(one: Figures, baseline: Figures) -> str | None:
    """Why this trial cannot win however fast it is, or None.

    Any extra damage counts, with no allowance for noise, because a short test can show only a few damaged replies.
    """
    if one.damage_rate > baseline.damage_rate:
        return f"it is more damaged, {one.damaged} of {one.judged} against {baseline.damaged} of {baseline.judged}"
    if one.refused != baseline.refused:
        return "it does not serve the same requests"
    return None


def _reason(one: Figures, baseline: Figures, base_time: Estimate) -> str:
    if not (time := one.reply_seconds):
        speed = "has too few timed replies"
    elif _is_faster(time, base_time) or _is_faster(base_time, time):
        speed = f"takes {_change(time, base_time)}"
    else:
        speed = "makes no difference beyond the noise"
    objection = _objection(one, baseline) or ("it is only for comparison" if one.trial.unrepaired else None)
    return f"{one.trial.label.capitalize()} {speed}" + (f", and cannot win: {objection}." if objection else ".")


def _change(time: Estimate, base_time: Estimate) -> str:
    change = time.mean / base_time.mean - 1
    return f"{abs(change):.0%} {'more' if change > 0 else 'less'} time"
