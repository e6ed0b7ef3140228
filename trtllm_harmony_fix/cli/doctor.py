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
from ..launch.plan import Plan
from ..launch.preflight import kernel_findings
from ..launch.recipes import RECOMMENDED
from ..launch.redaction import Redactor
from .serve_arguments import PASS_THROUGH, plan_of

_COLOURS = {"ok": None, "warning": "yellow", "error": "red"}


@click.command(context_settings=PASS_THROUGH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGUMENTS OF trtllm-harmony-serve]")
@click.option("--library", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Only scan this library.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(arguments: tuple[str, ...], library: Path | None, as_json: bool) -> None:
    """Check this machine, or a start, and say what to do next.

    TensorRT-LLM itself reads the flags and options, but no weights are loaded or downloaded.
    Exits 1 if a start would fail, a patch does not fit, or TensorRT-LLM's GPU code has its known bug, even where
    a start would repair that.
    """
    plan = plan_of(arguments)
    try:
        if library:
            kernel = diagnose([library], first_gpu(), plan.engine_settings if arguments else None)
            examination = Examination(list(kernel_findings(kernel, plan.settings)), kernel)
        else:
            examination = examine(plan)
    except OSError as error:
        raise BadInput(str(error)) from error
    step = _next_step(examination, plan, arguments)
    if as_json:
        click.echo(json.dumps(examination.to_json() | {"next": step}))
    else:
        for finding in examination.findings:
            click.secho(printable(finding), fg=_COLOURS[finding.level])
        click.echo(f"\nNext: {printable(step)}")
    sys.exit(int(examination.would_fail or examination.is_unfit or examination.kernel.is_defective))


def _next_step(examination: Examination, plan: Plan, arguments: Sequence[str]) -> str:
    if error := next((finding for finding in examination.findings if finding.level == "error"), None):
        return f"do what the {error.check} error says, since it would stop a start. Then run doctor again."
    if examination.is_unfit:
        return "upgrade trtllm-harmony-fix, or use a TensorRT-LLM that it fits. Then run doctor again."
    words = arguments if arguments or plan.recipe else ["--harmony-recipe", RECOMMENDED]
    start = shlex.join(["trtllm-harmony-serve", *Redactor().command(words)])
    port = f" localhost:{plan.line.flags['port']}" if plan.line and "port" in plan.line.flags else ""
    return f"start the server with `{start}`. When it is ready, run `trtllm-harmony check{port}`."
