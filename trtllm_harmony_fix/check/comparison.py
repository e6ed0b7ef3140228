"""Shows the results of several checks side by side, for a terminal or as Markdown."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import click

from ..base.terminal import WIDTH, clipped, wrapped
from ..harmony.tokens import MARKERS
from .classify import FAULTS, UNSUPPORTED
from .greedy import first_difference
from .results import CheckResults, summarise
from .tables import amount, rate

Runs = Mapping[str, CheckResults]
_BAR_WIDTH = 24
_LABEL_WIDTH = 24
_CONTEXT = 3  # tokens shown on each side of a divergence


class BarChart(NamedTuple):
    title: str
    cells: list[tuple[float | None, str]]  # for each run, a bar's length and the text beside it


def charts(runs: Runs) -> Iterator[BarChart]:
    summaries = [summarise(run.replies) for run in runs.values()]

    def rates(title: str, counts: Sequence[int]) -> BarChart:
        pairs = zip(counts, (summary["judged"] for summary in summaries), strict=True)
        return BarChart(title, [(count / total if total else None, rate(count, total)) for count, total in pairs])

    yield rates("All faults (95% interval)", [summary["faults"] for summary in summaries])
    for name, label in FAULTS.items():
        if any(counts := [summary["classes"].get(name, 0) for summary in summaries]):
            yield rates(label[0].upper() + label[1:], counts)
    repairs = [sum(run.repairs.values()) if run.repairs else None for run in runs.values()]
    yield BarChart("Turns recovered or resumed", [(count, "-" if count is None else str(count)) for count in repairs])
    for title, key, unit in [
        ("Time to first token", "first_token_seconds", " s"),
        ("Reading the prompt, in tokens per second", "prompt_tokens_per_second", ""),
        ("Writing the reply, in tokens per second after the first", "output_tokens_per_second", ""),
    ]:
        yield BarChart(title, [(summary[key], amount(summary[key], unit)) for summary in summaries])


def divergences(runs: Runs) -> Iterator[dict[str, Any]]:
    """For each later run and each prompt, where the run's greedy tokens first differ from the first run's.

    `token` counts from 0, and is None where the two runs agree.
    """
    (_, first), *others = runs.items()
    for label, run in others:
        for prompt in filter(run.greedy.__contains__, first.greedy):
            index = first_difference(first.greedy[prompt], run.greedy[prompt])
            around = slice(0, 0) if index is None else slice(max(0, index - _CONTEXT), index + _CONTEXT + 1)
            tokens = {"first": first.greedy[prompt][around], "this": run.greedy[prompt][around]}
            yield {"run": label, "prompt": prompt, "token": index, **tokens}


def _notes(runs: Runs) -> Iterator[str]:
    for label, run in runs.items():
        if run.stopped_early:
            yield f"{label} stopped early: {run.stopped_early}."
        if not run.greedy:
            yield f"{label} has no greedy tokens: its /v1/completions gave no token ids, or was not asked."
    if len({(run.model, run.concurrency) for run in runs.values()}) > 1:
        yield "The runs differ in model or concurrency, so their speeds cannot be compared."
    apis = {label: {row.api for row in run.replies if row.reply_class != UNSUPPORTED} for label, run in runs.items()}
    for label, judged in apis.items():
        if lacking := sorted(set().union(*apis.values()) - judged):
            yield f"{label} has no judged reply on {' or '.join(lacking)}, so its rates cover fewer routes."
    yield from divergence_lines(runs)


def divergence_lines(runs: Runs) -> Iterator[str]:
    first, found = next(iter(runs)), list(divergences(runs))
    for label in dict.fromkeys(one["run"] for one in found):
        own = [one for one in found if one["run"] == label]
        differing = [one for one in own if one["token"] is not None]
        yield f"Greedy tokens: {label} diverges from {first} on {len(differing)} of {len(own)} prompts."
        for one in differing:
            sides = (" ".join(MARKERS.get(token, str(token)) for token in one[side]) for side in ("first", "this"))
            yield f"  {one['prompt']}, at token {one['token']}: " + " against ".join(sides)


def bars(labels: Iterable[str], chart: BarChart, longest: float | None = None) -> Iterator[str]:
    longest = longest or max((value or 0 for value, _ in chart.cells), default=0) or 1
    for label, (value, text) in zip(labels, chart.cells, strict=True):
        name = clipped(label if len(label) <= _LABEL_WIDTH else "…" + label[1 - _LABEL_WIDTH :], _LABEL_WIDTH)
        bar = "█" * round(_BAR_WIDTH * (value or 0) / longest)
        yield f"  {name:<{_LABEL_WIDTH}} {bar:<{_BAR_WIDTH}} {text}"[:WIDTH]


def terminal(runs: Runs) -> Iterator[str]:
    for chart in charts(runs):
        yield click.style(chart.title, bold=True)
        yield from bars(runs, chart)
    yield ""
    yield from map(wrapped, _notes(runs))


def markdown(runs: Runs) -> Iterator[str]:
    yield "| | " + " | ".join(map(_plain, runs)) + " |"
    yield "| --- " * (len(runs) + 1) + "|"
    yield "| Model | " + " | ".join(_plain(run.model) for run in runs.values()) + " |"
    for title, cells in charts(runs):
        yield f"| {title} | " + " | ".join(text for _, text in cells) + " |"
    lines = list(_notes(runs))
    for label, run in runs.items():
        examples = {row.reply_class: row for row in reversed(run.replies) if row.reply_class in FAULTS}
        lines += [
            f"{label}, {FAULTS[name]} ({row.scenario}, {row.route}): {row.detail}" for name, row in examples.items()
        ]
    yield "\n" + code_block(clipped(line, 300) for line in lines)


def code_block(lines: Iterable[str]) -> str:
    """A Markdown code block. Its fence is longer than any run of backticks in the lines, so they cannot close it."""
    block = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block))])
    return f"{fence}text\n{block}\n{fence}"


def _plain(text: str) -> str:
    """Escapes text for a Markdown table. Special characters become entities, so none can be markup or end a cell."""
    return re.sub(r"[^A-Za-z0-9 .,/-]", lambda found: f"&#{ord(found[0])};", clipped(text, 100))
