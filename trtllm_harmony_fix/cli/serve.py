"""`trtllm-harmony-serve`: our flags become variables, and everything else goes to `trtllm-serve` in this process."""

import importlib.util
import os
import sys

import click

from ..launch.settings import OPTIONS, SettingError, Settings
from .serve_arguments import split_arguments

_ABOUT = """Run trtllm-serve so that a gpt-oss tool call is never lost in silence and never invented.

Every argument and subcommand of trtllm-serve works here; `trtllm-harmony-serve serve --help` lists them too.
Each flag below is also a variable, such as TRTLLM_HARMONY_UNFIXED. The flag wins."""


def main() -> None:
    try:
        upstream_arguments, variables = split_arguments(sys.argv[1:])
        os.environ.update(variables)  # before MPI starts, so that every child process inherits them
        settings = Settings.load()
    except SettingError as error:
        click.echo(f"Error: {error}\nTry 'trtllm-harmony-serve --help'.", err=True)
        sys.exit(2)
    has_work = upstream_arguments or settings.recipe or settings.dry_run
    if "--help" in upstream_arguments or upstream_arguments == ["-h"] or not has_work:
        click.echo(help_text(), err=not upstream_arguments)
        if len(upstream_arguments) < 2 or not importlib.util.find_spec("tensorrt_llm"):
            sys.exit(0 if upstream_arguments else 2)
    _launch(upstream_arguments)


def help_text() -> str:
    formatter = click.HelpFormatter()
    formatter.write_usage("trtllm-harmony-serve", "[serve] MODEL [trtllm-serve options] [--harmony-* options]")
    formatter.write_paragraph()
    with formatter.indentation():
        formatter.write_text(_ABOUT)
    with formatter.section("Options"):
        formatter.write_dl([(f"{option.flag} {option.metavar or ''}", option.help) for option in OPTIONS])
    return formatter.getvalue()


def _launch(arguments: list[str]) -> None:
    from ..hooks.server.launch import run_trtllm_serve
    from ..hooks.server.protection import CannotProtect

    try:
        run_trtllm_serve(arguments)
    except CannotProtect as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2)


if __name__ == "__main__":
    main()
