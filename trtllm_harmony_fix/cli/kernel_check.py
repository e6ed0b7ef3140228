"""`trtllm-harmony kernel-check`"""

import json
import sys
from pathlib import Path

import click

from ..kernel import scan
from ..kernel.check.on_gpu import check_on_gpu
from ..kernel.check.result import NotChecked
from ..kernel.check.sources import from_checkout, from_libraries


@click.command("kernel-check")
@click.option(
    "--library",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Take the kernel from this library. Default: the installed TensorRT-LLM's.",
)
@click.option(
    "--source",
    "checkout",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Take the kernel from this checkout of TensorRT-LLM, which need not be built or installed.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def kernel_check(library: Path | None, checkout: Path | None, as_json: bool) -> None:
    """Test the attention kernel on this GPU.

    It runs the kernel that verifies drafted tokens, stock and edited, against a plain softmax. It needs no model.
    Exits 0 if the kernel is right, as it is or once edited, 1 if it is wrong, and 2 if it could not be checked.
    """
    if library and checkout:
        raise click.UsageError("Give --library or --source, not both.")
    libraries = [library] if library else scan.installed_libraries()
    try:
        result = check_on_gpu(from_checkout(checkout) if checkout else from_libraries(libraries))
    except NotChecked as reason:
        click.echo(json.dumps(reason.to_json()) if as_json else f"The kernel was not checked: {reason}.")
        sys.exit(2)
    click.echo(json.dumps(result.to_json()) if as_json else "\n".join(result.lines()))
    sys.exit(0 if result.edited.agrees else 1)
