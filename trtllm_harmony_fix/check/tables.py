"""Shows the results of one check in 80 columns."""

from collections.abc import Iterator, Sequence

import click

from ..base.terminal import clipped, wrapped
from .classify import FAULTS, UNSUPPORTED
from .results import CheckResults, JudgedReply, summarise, wilson


def rate(count: int, total: int) -> str:
    low, high = wilson(count, total)
    return f"{count}/{total} {count / total:.0%} ({low * 100:.0f}-{high:.0%})" if total else "-"


def amount(value: float | None, unit: str = "") -> str:
    return "-" if value is None else f"{value:.{2 if value < 10 else 0}f}{unit}"


def check_table(results: CheckResults) -> Iterator[str]:
    rows = results.replies
    yield wrapped(f"{results.model} at {results.url}" + (", with speculation off" if results.speculation_off else ""))
    yield ""
    yield f"{'':<21}{'faults (95% interval)':<32}{'first token':>13}{'tokens/s':>12}"
    for name in [*sorted({row.route for row in rows}), "all"]:
        summary = summarise([row for row in rows if name in (row.route, "all")])
        speed = f"{amount(summary['first_token_seconds'], ' s'):>13}{amount(summary['tokens_per_second']):>12}"
        yield f"{name:<21}{rate(summary['faults'], summary['judged']):<32}{speed}"
    yield from _by_class(rows)
    yield ""
    if repairs := results.repairs:
        yield wrapped(f"The server recovered {repairs['recovered']} turns and resumed {repairs['resumed']} meanwhile.")
        if any(repairs.values()):
            yield "So the model's output is being damaged, even where replies are clean."
    if results.stopped_early:
        yield wrapped(f"Stopped early: {results.stopped_early}.")
    failure = results.failure
    yield click.style(wrapped(f"FAIL: {failure}." if failure else "PASS"), fg="red" if failure else "green", bold=True)


def _by_class(rows: Sequence[JudgedReply]) -> Iterator[str]:
    judged = summarise(rows)["judged"]
    for name, label in [*FAULTS.items(), (UNSUPPORTED, UNSUPPORTED)]:
        if found := [row for row in rows if row.reply_class == name]:
            yield ""
            yield click.style(label, bold=True) + f": {rate(len(found), judged) if name in FAULTS else len(found)}"
            yield clipped("  in " + ", ".join(dict.fromkeys(row.scenario for row in found)))
            yield clipped(f"  {found[0].route}: {found[0].detail}")
