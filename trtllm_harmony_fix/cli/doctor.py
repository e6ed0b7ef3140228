"""`trtllm-harmony doctor`"""

import json
import sys
from pathlib import Path

import click

from ..base.files import BadInput
from ..base.terminal import shown
from ..kernel.diagnosis import diagnose
from ..kernel.gpu import first_gpu
from ..launch.examination import Examination, examine
from ..launch.preflight import kernel_findings
from .serve_arguments import PASS_THROUGH, plan_of

_COLOURS = {"ok": None, "warning": "yellow", "error": "red"}


@click.command(context_settings=PASS_THROUGH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGUMENTS OF trtllm-harmony-serve]")
@click.option("--library", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Only scan this library.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(arguments: tuple[str, ...], library: Path | None, as_json: bool) -> None:
    """Check this machine, or a start, in seconds.

    It imports no TensorRT-LLM. Exits 1 if a start would fail, a hook does not fit, or the kernel is defective.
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
    if as_json:
        click.echo(json.dumps(examination.to_json()))
    for finding in () if as_json else examination.findings:
        click.secho(shown(finding), fg=_COLOURS[finding.level])
    is_unfit = any(finding.check == "hooks" and finding.level != "ok" for finding in examination.findings)
    sys.exit(int(examination.would_fail or is_unfit or examination.kernel.is_defective))
