"""`trtllm-harmony recipe`"""

import json
from typing import Any

import click

from ..base.files import BadInput
from ..base.terminal import printable
from ..launch.findings import CannotStart
from ..launch.recipes import RECOMMENDED, Recipe, bundled_names, load_recipe
from ..launch.yaml_file import check_options
from .exports import EXPORTS, Deployment

_PORT = click.IntRange(1, 65535)
_ADVICE = f"Start with {RECOMMENDED}. `trtllm-harmony compare` shows whether another gains you something."


@click.group()
def recipe() -> None:
    """List, show and export ready-made starts."""


@recipe.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")
def list_recipes(as_json: bool) -> None:
    """List the bundled recipes."""
    recipes = [_load(name) for name in bundled_names()]
    if as_json:
        return click.echo(json.dumps([_facts(one) for one in recipes]))
    for one in recipes:
        click.echo(
            f"{click.style(one.name, bold=True)}{'' if one.ran_on_gpu else '  (not run on a GPU)'}\n  {one.summary}"
        )
    return click.echo(f"\n{_ADVICE}")


@recipe.command()
@click.argument("name")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def show(name: str, as_json: bool) -> None:
    """Print a recipe's files, with the reason for each setting."""
    one = _load(name)
    if as_json:
        return click.echo(json.dumps(_facts(one), default=str))
    return click.echo("\n---\n".join(f"# {file.path}\n{file.text.strip()}" for file in (one.file, one.options) if file))


@recipe.command()
@click.argument("name")
@click.option("--as", "kind", required=True, type=click.Choice(list(EXPORTS)))
@click.option("--image", help="An image that has this package. Default: what scripts/build-image makes.")
@click.option("--host", help="Default: the recipe's, or localhost. 0.0.0.0 serves the network, with no password.")
@click.option("--port", type=_PORT, help="Default: the recipe's, or 8000.")
@click.option("--hf-cache", metavar="DIR", help="The host's Hugging Face cache. Default: ~/.cache/huggingface.")
def export(name: str, kind: str, image: str | None, host: str | None, port: int | None, hf_cache: str | None) -> None:
    """Print a recipe as a docker command, a Compose file, a systemd unit or a sparkrun recipe."""
    one = _load(name)
    host = host or str(one.flags.get("host", "localhost"))
    try:
        port = port or int(_PORT(str(one.flags.get("port", 8000))))
    except click.BadParameter as error:
        raise BadInput(f"{one.file.place('flags', 'port')}: the port {error.message}") from error
    for finding in check_options(one.options) if one.options and not one.is_bundled else ():
        if finding.level == "error":
            raise BadInput(printable(f"{finding.message} {finding.advice}"))
        click.echo(printable(finding), err=True)
    if any(
        not text.isprintable() for text in (image or "", host, hf_cache or "", one.name, one.image, str(one.file.path))
    ):
        raise BadInput("A name, path or option holds a line break or another control character.")
    click.echo(EXPORTS[kind](Deployment(one, image, host, port, hf_cache)), nl=False)


def _load(name: str) -> Recipe:
    try:
        return load_recipe(name)
    except CannotStart as error:
        raise BadInput(str(error)) from error


def _facts(one: Recipe) -> dict[str, Any]:
    names = ("name", "summary", "model", "draft", "image", "nodes", "ran_on_gpu", "flags", "settings")
    files = {"options": one.option_values, "options_file": one.options and str(one.options.path)}
    return {name: getattr(one, name) for name in names} | files
