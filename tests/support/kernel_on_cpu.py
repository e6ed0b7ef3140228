"""`scripts/check-kernel`"""

import json
import sys
from pathlib import Path

import click

from support.ptx import Interpreter, PtxError
from trtllm_harmony_fix.kernel.check.cases import CASES, EACH_DEFECT, SPLIT_CASES, AttentionCase
from trtllm_harmony_fix.kernel.check.result import NotChecked
from trtllm_harmony_fix.kernel.check.run import check, measure
from trtllm_harmony_fix.kernel.check.sources import from_checkout
from trtllm_harmony_fix.kernel.edits import changed, changes_for

_NEAR_EDGES = [context for edge in (64, 128, 192, 256, 384, 512) for context in range(edge - 7, edge + 2)]
SWEEP = [
    AttentionCase(6, (context,), window, kv_heads=1)
    for context in (*_NEAR_EDGES, 1021, 4093)
    for window in (True, False)
]


@click.command()
@click.option(
    "--source", "tree", envvar="TRTLLM_SRC", show_envvar=True, required=True, type=Path, help="A source tree."
)
@click.option(
    "--sweep", is_flag=True, help="Instead of the usual cases, run every context near an edge, and long ones."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def main(tree, sweep, as_json):
    """Compile TensorRT-LLM's attention kernel as for a DGX Spark, and run it on the CPU against a plain softmax.

    It takes a few minutes. The exit status is that of trtllm-harmony kernel-check.
    """
    device = Interpreter()
    try:
        source, headers, _ = from_checkout(tree)
        result = check(device, source, headers, SWEEP if sweep else (*CASES, *SPLIT_CASES))
        alone = {
            name: measure(device, changed(source, [changes_for(source)[name]]), headers, EACH_DEFECT)
            for name in result.edits
        }
    except (NotChecked, OSError, PtxError) as error:
        reason = NotChecked(error)
        click.echo(json.dumps(reason.to_json()) if as_json else f"The kernel was not checked: {reason}.")
        sys.exit(2)
    if as_json:
        click.echo(json.dumps(result.to_json() | {"alone": {name: one.to_json() for name, one in alone.items()}}))
    else:
        *tables, verdict = result.lines()
        tables += [line for name, one in alone.items() for line in one.lines(f"Only the edit `{name}`")]
        click.echo("\n".join([*tables, verdict]))
    sys.exit(0 if result.edited.agrees else 1)


if __name__ == "__main__":
    main(prog_name="scripts/check-kernel")
