"""`trtllm-harmony decode`"""

import json
import sys
from pathlib import Path

import click

from ..base.terminal import printable
from ..harmony.tools import Tool, ToolSet
from .explain import explain
from .turn_files import read_turns


@click.command()
@click.argument("file", type=click.Path(path_type=Path, allow_dash=True))
@click.option("--tool", "tools", multiple=True, metavar="NAME", help="For ids and text: a tool on offer. Default: any.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line, one for each turn.")
def decode(file: Path, tools: tuple[str, ...], as_json: bool) -> None:
    """Explain what a model's output means, and what is wrong with it.

    FILE is a capture, a JSON list of token ids, Harmony text, or a file of cases. Exits 1 if it holds a fault.
    """
    found_fault = False
    for turn in read_turns(file, ToolSet(map(Tool, tools), any_function=not tools)):
        explanation = explain(turn.capture)
        summary = explanation.to_json()
        found_fault |= bool(summary["faults"])
        if as_json:
            click.echo(json.dumps({"id": turn.id, **summary}))
            continue
        click.secho(f"{printable(turn.id)}: {summary['outcome']}", bold=True)
        if turn.capture.note:
            click.echo(f"  {printable(turn.capture.note)}")
        tokens = () if turn.is_case else explanation.token_lines()
        click.echo("\n".join([*tokens, *explanation.fault_lines(), *explanation.result_lines()]))
    sys.exit(int(found_fault))
