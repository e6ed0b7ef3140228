"""`trtllm-harmony doctor`"""

import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from ..app.examination import Examination, examine
from ..base.files import BadInput
from ..base.terminal import printable
from ..kernel.diagnosis import diagnose
from ..kernel.gpu import first_gpu
from ..launch.invocation import Invocation
from ..launch.kernel_decision import decide_kernel
from ..launch.recipes import RECOMMENDED
from ..launch.redaction import Redactor
from .serve_arguments import PASS_THROUGH, invocation_of

_COLOURS = {"ok": None, "warning": "yellow", "error": "red"}


@click.command(context_settings=PASS_THROUGH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGUMENTS OF trtllm-harmony-serve]")
@click.option("--library", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Only scan this library.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(arguments: tuple[str, ...], library: Path | None, as_json: bool) -> None:
    """Check this machine, or a start, and say what to do next.

    TensorRT-LLM itself reads the flags and options, but no weights are loaded or downloaded.
    Exits 1 if a start would fail, a patch does not fit, or the start would use GPU code that is not known to be right.
    With --library, it exits 1 if that code has its known bug.
    """
    invocation = invocation_of(arguments)
    try:
        if library:
            diagnosis = diagnose([library], first_gpu(), invocation.engine_settings if arguments else None)
            kernel = decide_kernel(diagnosis, invocation.settings)
            examination, is_sound = Examination([kernel.finding], kernel), not diagnosis.is_defective
        else:
            examination = examine(invocation)
            is_sound = examination.is_sound
    except OSError as error:
        raise BadInput(str(error)) from error
    step = _next_step(examination, invocation, arguments)
    if as_json:
        click.echo(json.dumps(examination.to_json() | {"next": step}))
    else:
        for finding in examination.findings:
            click.secho(printable(finding), fg=_COLOURS[finding.level])
        click.echo(f"\nNext: {printable(step)}")
    sys.exit(int(not is_sound))


def _next_step(examination: Examination, invocation: Invocation, arguments: Sequence[str]) -> str:
    if error := next((finding for finding in examination.findings if finding.level == "error"), None):
        return f"do what the {error.check} error says, since it would stop a start. Then run doctor again."
    if examination.is_unfit:
        return "upgrade trtllm-harmony-fix, or use a TensorRT-LLM that it fits. Then run doctor again."
    words = arguments if arguments or invocation.recipe else ["--harmony-recipe", RECOMMENDED]
    start = shlex.join(["trtllm-harmony-serve", *Redactor().command(words)])
    port = f" localhost:{invocation.line.flags['port']}" if invocation.line and "port" in invocation.line.flags else ""
    return f"start the server with `{start}`. When it is ready, run `trtllm-harmony check{port}`."
