"""`trtllm-harmony doctor`"""

import json
import sys
from pathlib import Path

import click

from ..hooks.kernel import scan
from ..hooks.kernel.diagnosis import LATER_FIXES, diagnose
from ..hooks.kernel.gpu import first_gpu
from .files import BadInput


@click.command()
@click.option("--library", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Scan this file alone.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(library: Path | None, as_json: bool) -> None:
    """Check this machine before a model loads."""
    try:
        diagnosis = diagnose([library] if library else scan.installed_libraries(), first_gpu(), None)
    except OSError as error:
        raise BadInput(str(error)) from error
    click.echo(json.dumps({"kernel": diagnosis.to_json()}) if as_json else LATER_FIXES)
    sys.exit(int(diagnosis.is_defective))
