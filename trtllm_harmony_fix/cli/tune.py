"""`trtllm-harmony tune`"""

import json
import os
import re
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

import click

from ..base.files import READABLE_BY_ALL, BadInput, write_file
from ..base.terminal import printable, wrapped
from ..check.own_requests import read_own_requests
from ..launch.preflight import check_start
from ..tune import report
from ..tune.measures import MIN_ROUNDS
from ..tune.record import Tuning
from ..tune.starts import Start
from ..tune.tuner import Tuner, Workload
from ..tune.verdict import verdict_on
from .check import EXIT_INTERRUPTED
from .serve_arguments import PASS_THROUGH, invocation_of, split_arguments

_SECONDS = click.FloatRange(0.01, 86_400)


def _lengths(context: click.Context, option: click.Parameter, text: str) -> set[int]:
    words = text.replace(",", " ").split()
    if not words or not all(re.fullmatch(r"[0-9]{1,2}", word) for word in words):
        raise click.BadParameter("give whole numbers under 100, with commas between them, as in 0,1,3.")
    return set(map(int, words))


@click.command(context_settings=PASS_THROUGH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="ARGUMENTS OF trtllm-harmony-serve")
@click.option(
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="For the report and the recipe. Give the same folder again to go on after Ctrl-C.",
)
@click.option(
    "--draft-lengths",
    default="0,1,2,3,5",
    show_default=True,
    callback=_lengths,
    help="0 is no speculation, and is always tried.",
)
@click.option(
    "--repeat",
    "rounds",
    default=5,
    show_default=True,
    type=click.IntRange(MIN_ROUNDS, 1000),
    help="Rounds of the work at each length. More can tell smaller differences.",
)
@click.option("--requests", type=click.Path(path_type=Path), help="Your own request bodies, as the work.")
@click.option("--concurrency", default=1, show_default=True, type=click.IntRange(1, 1024), help="Requests at once.")
@click.option("--unrepaired", is_flag=True, help="Also run your own draft length on the kernel as NVIDIA ships it.")
@click.option("--timeout", default=600.0, show_default=True, type=_SECONDS, help="Seconds a reply.")
@click.option("--start-timeout", default=7200.0, show_default=True, type=_SECONDS, help="Seconds a start.")
@click.option("--json", "as_json", is_flag=True, help="Print the verdict and the figures as one JSON object.")
def tune(
    arguments: tuple[str, ...],
    out: Path,
    draft_lengths: set[int],
    requests: Path | None,
    unrepaired: bool,
    as_json: bool,
    **work: Any,
) -> None:
    """Find out whether speculation pays on this machine, and at which draft length.

    It starts the server at each length in turn, gives it an agent's work, and writes report.md and the winner's recipe.
    On a Spark, allow about two hours. Exits 1 if it reaches no verdict.
    """
    start = _checked_start(arguments)
    if unrepaired and not start.draft_length:
        raise BadInput("--unrepaired runs at the max_draft_len of your options, and they have none.")
    tuner = Tuner(start, Workload(read_own_requests(requests) if requests else [], **work), out)
    own_length = [start.draft_length] if unrepaired and start.draft_length else []
    trials = [tuner.tuning.trial(length) for length in sorted({0, *draft_lengths, *own_length})]
    trials += [tuner.tuning.trial(length, unrepaired=True) for length in own_length]
    for stop_signal in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop_signal) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop_signal, signal.default_int_handler)
    try:
        tuner.run(trials)
    except KeyboardInterrupt:
        click.echo("\nStopped, and the server too. Run the same command again to go on from here.", err=True)
        sys.exit(EXIT_INTERRUPTED)
    _conclude(tuner.tuning.model_copy(update={"trials": trials}), start, out, as_json)


def _checked_start(arguments: tuple[str, ...]) -> Start:
    invocation = invocation_of(arguments)
    if errors := [finding for finding in check_start(invocation) if finding.level == "error"]:
        raise BadInput("\n".join(printable(f"{error.message} {error.advice}") for error in errors))
    return Start(invocation, os.environ | split_arguments(arguments)[1])


def _conclude(tuning: Tuning, start: Start, out: Path, as_json: bool) -> None:
    write_file(out / "report.md", report.markdown(tuning), READABLE_BY_ALL)
    notes = ["", f"The report is {printable(out / 'report.md')}."]
    if (winner := verdict_on(tuning.trials).winner) is not None:
        secrets = start.write_winner(out, winner, ran_on_gpu=bool(tuning.machine.get("gpu")))
        notes += [f"To start the winner: trtllm-harmony-serve --harmony-recipe {printable(shlex.quote(str(out)))}"]
        if left_out := [*start.flags_left_out, *secrets]:
            notes += [wrapped(f"Give these again yourself, since the recipe leaves them out: {', '.join(left_out)}.")]
    click.echo(json.dumps(report.as_json(tuning)) if as_json else "\n".join(["", *report.terminal(tuning)]))
    click.echo("\n".join(notes), err=as_json)
    sys.exit(1 if winner is None else 0)
