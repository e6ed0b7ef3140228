"""`trtllm-harmony compare`"""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

import click

from ..check import comparison
from ..check.results import CheckResults, summarise
from ..check.run import INTERRUPTED, Checker
from .check import EXIT_INTERRUPTED, jobs_of, run_options


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="A B [C ...]")
@run_options
@click.option("--markdown", is_flag=True, help="Print Markdown, to paste into a bug report.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def compare(
    sources: tuple[str, ...], repeat: int, requests: Path | None, markdown: bool, as_json: bool, **connection: Any
) -> None:
    """Show faults and speed side by side, and where greedy tokens diverge.

    Each source is a server's URL, or a file saved by `check --out`. A file from `check --speculation both` counts as
    two. Exits 1 if any of them has a fault.
    """
    usage = click.UsageError("Give two or more sources, and at most one of --markdown and --json.")
    if (markdown and as_json) or (len(sources) < 2 and _is_url(sources[0])):
        raise usage
    jobs = jobs_of(requests, repeat)
    opened = [
        Checker(source, **connection) if _is_url(source) else CheckResults.read(Path(source)) for source in sources
    ]
    runs: dict[str, CheckResults] = {}
    was_interrupted = False
    for source, one in zip(sources, opened, strict=True):
        if isinstance(one, Checker):
            one.results.stopped_early = INTERRUPTED if was_interrupted else None
            was_interrupted = was_interrupted or one.run(jobs, with_greedy=True).stopped_early == INTERRUPTED
        for label, run in (one.results if isinstance(one, Checker) else one).runs(source).items():
            runs[label if label not in runs else f"{label} ({len(runs) + 1})"] = run
    if len(runs) < 2:
        raise usage
    if as_json:
        listed = [
            {"source": label, "passed": not run.failure, **summarise(run.replies), "repairs": run.repairs}
            for label, run in runs.items()
        ]
        click.echo(json.dumps({"runs": listed, "divergences": list(comparison.divergences(runs))}))
    else:
        click.echo("\n".join((comparison.markdown if markdown else comparison.terminal)(runs)))
    sys.exit(EXIT_INTERRUPTED if was_interrupted else int(any(run.failure for run in runs.values())))


def _is_url(source: str) -> bool:
    return "://" in source or (not os.path.exists(source) and bool(re.fullmatch(r"[\w.-]+:\d+(/.*)?", source)))
