"""Shows a tuning in a terminal, and as the report to post upstream. Neither holds a prompt or a reply."""

import json
from collections.abc import Iterator, Sequence

import click
import yaml

from ..base.terminal import printable, wrapped
from ..check.comparison import BarChart, bars, code_block, divergence_lines
from ..check.tables import amount, rate
from .measures import Estimate, Figures, figures_of
from .record import Tuning
from .verdict import MIN_DIFFERENCE, verdict_on

_METHOD = (
    "Each length had a start of its own, a warm-up, and then the same work in several rounds. Ranges are 95% intervals."
    " A length wins only if its time for a reply lies wholly below that of no speculation, by"
    f" {MIN_DIFFERENCE:.0%} at least, and it is no more damaged. Damage is a reply with a fault, or a turn that"
    " trtllm-harmony-fix had to recover or resume."
)


def terminal(tuning: Tuning) -> Iterator[str]:
    verdict = verdict_on(tuning.trials)
    yield from _chart_lines(figures_of(tuning.trials))
    yield from map(wrapped, [*_notes(tuning), *verdict.reasons])
    yield ""
    yield click.style(wrapped(verdict.headline), bold=True)


def as_json(tuning: Tuning) -> dict[str, object]:
    """The verdict and each trial's figures. An estimate is written as its mean, low end and high end."""
    trials = [
        {"draft_length": one.trial.draft_length, "unrepaired": one.trial.unrepaired, "refused": sorted(one.refused)}
        | _without(vars(one), "trial", "refused")
        for one in figures_of(tuning.trials)
    ]
    return verdict_on(tuning.trials)._asdict() | {"trials": trials}


def markdown(tuning: Tuning) -> str:
    verdict, measured = verdict_on(tuning.trials), [trial for trial in tuning.trials if trial.rounds]
    kernels = {trial.label: (trial.rounds[0].results.server or {}).get("kernel") for trial in measured}
    parts = [
        "# Speculation by draft length, measured with `trtllm-harmony tune`",
        f"**{verdict.headline}**",
        code_block(map(printable, verdict.reasons)),
        "## Figures",
        code_block([*_chart_lines(figures_of(tuning.trials)), *_notes(tuning)]),
        _METHOD,
        "## Versions and GPU",
        _as_yaml(tuning.machine),
        "## Options and work",
        _as_yaml(tuning.conditions | {"rounds": {trial.label: len(trial.rounds) for trial in measured}}),
        "## The attention kernel in each start",
        _as_yaml({label: _without(status or {}, "note", "warning", "libraries") for label, status in kernels.items()}),
        "## `trtllm-harmony kernel-check`",
        _as_yaml(_kernel_check_summary(tuning)),
    ]
    return "\n\n".join(parts) + "\n"


def _chart_lines(figures: Sequence[Figures]) -> Iterator[str]:
    times = {
        "Seconds to the first token": [one.first_token_seconds for one in figures],
        "Tokens per second after the first": [one.tokens_per_second for one in figures],
        "Seconds for the whole work": [one.round_seconds for one in figures],
        "Seconds for a reply of the same length (this decides)": [one.reply_seconds for one in figures],
    }
    damage = BarChart("Damaged replies", [(one.damage_rate, rate(one.damaged, one.judged)) for one in figures])
    charts = [BarChart(title, list(map(_cell, estimates))) for title, estimates in times.items()]
    for chart in [*charts, damage] if figures else ():
        yield from (chart.title, *bars([one.trial.label for one in figures], chart), "")
    for one in figures:
        if any(one.acceptance.values()):
            chart = BarChart("", [_cell(share and _in_per_cent(share)) for share in one.acceptance.values()])
            yield f"Steps that accepted the draft at each position, in %: {one.trial.label}"
            yield from (*bars([f"position {position}" for position in one.acceptance], chart, longest=100), "")


def _cell(value: Estimate | None) -> tuple[float | None, str]:
    return (value.mean, f"{amount(value.mean)} ({amount(value.low)}-{amount(value.high)})") if value else (None, "-")


def _in_per_cent(share: Estimate) -> Estimate:
    return Estimate(*(100 * min(part, 1) for part in share))


def _notes(tuning: Tuning) -> Iterator[str]:
    figures = figures_of(tuning.trials)
    for one in figures:
        if one.refused:
            names = "; ".join(sorted(one.refused))
            yield f"With {one.trial.label}, the server refused these requests, which are left out: {names}."
        if not one.trial.results().greedy:
            yield f"With {one.trial.label}, the server gave no greedy tokens to compare."
    if figures:
        yield from divergence_lines({one.trial.label: one.trial.results() for one in figures})


def _kernel_check_summary(tuning: Tuning) -> dict[str, object]:
    found = tuning.kernel_check
    return found | {side: _without(found[side], "cases") for side in ("stock", "edited") if found.get(side)}


def _without(mapping: dict[str, object], *keys: str) -> dict[str, object]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _as_yaml(value: object) -> str:
    plain = json.loads(json.dumps(value))  # so that no value is written as an alias of another
    return code_block(yaml.safe_dump(plain, sort_keys=False).splitlines())
