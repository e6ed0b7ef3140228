"""`trtllm-harmony-serve`: our flags become variables, and everything else goes to `trtllm-serve`.

Upstream's command runs in this process, so the handling of signals and the exit status are upstream's own.
"""

import importlib.util
import os
import sys
from typing import NoReturn

import click

from ..launch.settings import SettingError
from .serve_arguments import SERVE, split_arguments


def main() -> None:
    try:
        arguments, variables = split_arguments(sys.argv[1:])
        # The variables are set before MPI starts, so that every child inherits them. Ray's workers need TRTLLM_HARMONY.
        os.environ.update(variables, TRTLLM_HARMONY="1")
        _show_help_if_wanted(arguments)
        _run(arguments)
    except SettingError as error:
        _fail(f"{error}\nTry 'trtllm-harmony-serve --help'.")


def _show_help_if_wanted(arguments: list[str]) -> None:
    has_work = arguments or os.environ.get("TRTLLM_HARMONY_RECIPE") or os.environ.get("TRTLLM_HARMONY_DRY_RUN")
    if "--help" in arguments or arguments == ["-h"] or not has_work:
        click.echo(SERVE.get_help(click.Context(SERVE, info_name=SERVE.name)), err=not arguments)
        if len(arguments) < 2 or not importlib.util.find_spec("tensorrt_llm"):
            sys.exit(0 if arguments else 2)


def _run(arguments: list[str]) -> None:
    from ..app import autoload
    from ..app.process import CannotProtect
    from ..app.start import arguments_for_upstream, start
    from ..trtllm.lookup import DoesNotFit, find

    autoload.cancel_automatic_start()
    try:
        process = start(arguments)
        command = find("command")
    except CannotProtect as error:
        _fail(str(error))
    except DoesNotFit as error:
        _fail(f"TensorRT-LLM's own command cannot be loaded: {error}.")
    # sys.argv is left unchanged, because later releases start further front ends from it.
    command(args=arguments_for_upstream(process))


def _fail(message: str) -> NoReturn:
    click.echo(f"Error: {message}", err=True)
    sys.exit(2)


if __name__ == "__main__":
    main()
