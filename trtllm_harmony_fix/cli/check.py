"""`trtllm-harmony check`"""

import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click

from ..base.files import BadInput, write_file
from ..check import comparison
from ..check.battery import battery
from ..check.own_requests import read_own_requests
from ..check.results import CheckResults
from ..check.run import INTERRUPTED, Checker, CheckJob, streamed_and_not
from ..check.tables import check_table
from ..launch.redaction import Redactor
from .running import running_server
from .serve_arguments import invocation_of

Command = TypeVar("Command", bound=Callable[..., Any])
EXIT_INTERRUPTED = 130
_RUN_OPTIONS = (
    click.option("--repeat", default=1, show_default=True, type=click.IntRange(1, 10_000), help="Times to send each."),
    click.option("--concurrency", default=1, show_default=True, type=click.IntRange(1, 1024), help="Requests at once."),
    click.option(
        "--timeout", default=180.0, show_default=True, type=click.FloatRange(0.01, 86_400), help="Seconds a reply."
    ),
    click.option(
        "--requests", type=click.Path(path_type=Path), help="Your own request bodies, in place of the battery."
    ),
    click.option("--model", help="Default: what the server lists."),
)


def run_options(command: Command) -> Command:
    for option in reversed(_RUN_OPTIONS):
        command = option(command)
    return command


def jobs_of(requests: Path | None, repeat: int) -> list[CheckJob]:
    return streamed_and_not(read_own_requests(requests) if requests else list(battery()), repeat)


@click.command()
@click.argument("url", default="localhost:8000")
@run_options
@click.option(
    "--speculation",
    type=click.Choice(["on", "off", "both"]),
    default="on",
    help="off turns it off in each request, and both compares the two. They need a server with --harmony-per-request.",
)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Save every reply here, for `compare`.")
@click.option("--json", "as_json", is_flag=True, help="Print the same as one JSON object.")
def check(
    url: str, repeat: int, requests: Path | None, speculation: str, out: Path | None, as_json: bool, **connection: Any
) -> None:
    """Test whether tool calls arrive from any server, on chat, Responses and Messages.

    URL is localhost:8000 unless given. Each request is sent streamed and not. An API key comes from OPENAI_API_KEY.
    Exits 1 on any fault.
    """
    jobs = jobs_of(requests, repeat)
    if out and not os.access(out if out.exists() else out.parent, os.W_OK):
        raise BadInput.at(out, None, "cannot be written")
    if out and requests and out.resolve() == requests.resolve():
        raise BadInput.at(out, None, "is also the file of --requests, which would be overwritten")
    first = Checker(url, speculation=speculation == "on", **connection)
    second = Checker(url, **connection) if speculation == "both" else None
    results = first.run(jobs, with_greedy=not requests)
    if second and not results.stopped_early:
        baseline, results = results, second.run(jobs, with_greedy=not requests)
        results.baseline = baseline
    results.options = _local_options(results.url) if out or as_json else None
    text = json.dumps(results.to_json())
    try:
        if out:
            write_file(out, text + "\n")
    finally:
        click.echo(text if as_json else "\n".join(_lines(results)))
    sys.exit(EXIT_INTERRUPTED if results.stopped_early == INTERRUPTED else int(results.failure is not None))


def _local_options(url: str) -> dict[str, Any] | None:
    if not (running := running_server(url)):
        return None
    redactor = Redactor(running.environment)
    try:
        return redactor.options(invocation_of(running.arguments, running.environment).engine_settings)
    except BadInput as error:
        click.echo(f"The server's options are left out: {redactor.text(error.message)}", err=True)
        return None


def _lines(results: CheckResults) -> Iterator[str]:
    if results.baseline:
        yield from (*comparison.terminal(results.runs()), "")
    yield from check_table(results)
