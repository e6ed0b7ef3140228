"""`trtllm-harmony`: the tools round the server. Exit status: 0 fine, 1 a fault was found, 2 bad usage or input."""

import click

from .. import __version__
from .check import check
from .compare import compare
from .connect import connect
from .decode import decode
from .demo import demo
from .doctor import doctor
from .kernel_check import kernel_check
from .recipe import recipe
from .replay import replay
from .report import report
from .status import status
from .tune import tune


@click.group(
    commands=[check, compare, connect, decode, demo, doctor, kernel_check, recipe, replay, report, status, tune],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """Tools for gpt-oss on TensorRT-LLM. To serve a model, run trtllm-harmony-serve."""


if __name__ == "__main__":
    main()
