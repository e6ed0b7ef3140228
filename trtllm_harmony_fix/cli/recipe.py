"""`trtllm-harmony recipe`"""

import difflib
import json
import os
from collections.abc import Sequence
from typing import Any

import click

from ..base.files import BadInput
from ..base.keys import read_keys
from ..base.origins import is_loopback
from ..base.terminal import printable
from ..launch.findings import CannotStart
from ..launch.recipes import RECOMMENDED, Recipe, bundled_names, load_recipe
from ..launch.settings import OPTIONS, Settings
from .deployment import KEYS, Deployment
from .exports import EXPORTS
from .mounts import named_paths
from .serve_arguments import PASS_THROUGH, invocation_of, split_arguments

_PORT = click.IntRange(1, 65535)
_NOT_EXPORTED = {
    "api_key": "An export never holds a key. Set TRTLLM_HARMONY_API_KEY where the server starts, and it is passed on.",
    "recipe": "The recipe is this command's first argument.",
    "dry_run": "The server would never start. Give the same arguments to `trtllm-harmony doctor` instead.",
}
_KEY_SETTINGS = ("api_key_file", "require_keys")  # the deployment writes these flags itself
_ADVICE = f"Start with {RECOMMENDED}. `trtllm-harmony tune` shows whether Eagle3 gains you something."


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
    """Print a recipe, with the reason for each setting. Save that in a file to make it your own."""
    one = _load(name)
    if as_json:
        return click.echo(json.dumps(_facts(one), default=str))
    return click.echo(one.as_one_file())


@recipe.command(context_settings=PASS_THROUGH)
@click.argument("name")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGUMENTS OF trtllm-harmony-serve]")
@click.option("--as", "kind", required=True, type=click.Choice(list(EXPORTS)))
@click.option("--image", help="An image that has this package. Default: the one that this runs in, or the last built.")
@click.option("--host", help="Default: the recipe's, or localhost. 0.0.0.0 serves the network.")
@click.option("--port", type=_PORT, help="Default: the recipe's, or 8000.")
@click.option("--hf-cache", metavar="DIR", help="The host's Hugging Face cache. Default: ~/.cache/huggingface.")
@click.option("--ssh-key", metavar="FILE", help="The key to the other machines. Default: ~/.ssh/id_ed25519_shared.")
@click.option("--open", "is_open", is_flag=True, help="Let it start with no keys, for whoever can reach the port.")
def export(
    name: str,
    arguments: tuple[str, ...],
    kind: str,
    image: str | None,
    host: str | None,
    port: int | None,
    hf_cache: str | None,
    ssh_key: str | None,
    is_open: bool,
) -> None:
    """Print a recipe as a docker command, a Compose file, a systemd unit or a sparkrun recipe.

    After the recipe's name, give any other arguments of the start. The files and folders that they name are mounted.
    """
    _refuse_misspelt_flags(name, arguments)
    one = _load(name)
    plan = invocation_of(arguments, {"TRTLLM_HARMONY_RECIPE": name})
    if not plan.line:
        raise BadInput("Only a start that serves a model can be exported.")
    for finding in plan.findings:
        if finding.level == "error":
            raise BadInput(printable(f"{finding.message} {finding.advice}"))
        if finding.level == "warning":
            click.echo(printable(finding), err=True)
    try:
        port = port or int(_PORT(str(one.flags.get("port", 8000))))
    except click.BadParameter as error:
        raise BadInput(f"{one.file.place('flags', 'port')}: the port {error.message}") from error
    upstream, variables = split_arguments(arguments)
    host, key_file = host or str(one.flags.get("host", "localhost")), _key_file(plan.settings)
    deployment = Deployment(
        recipe=one,
        host=host,
        port=port,
        arguments=[*_our_flags(variables), *(upstream[1:] if upstream[:1] == ["serve"] else upstream)],
        paths=_existing_paths(named_paths(one, upstream)),
        captures=_absolute_path(plan.settings.capture),
        given_image=image,
        hf_cache=_absolute_path(hf_cache),
        ssh_key=_absolute_path(ssh_key),
        key_file=key_file,
        is_shared=_is_shared(host, key_file, plan.settings, is_open=is_open),
    )
    texts = [*arguments, *deployment.paths, image, hf_cache, ssh_key, deployment.working_folder, deployment.captures]
    if not all(str(text).isprintable() for text in (*texts, key_file, host, one.name, one.file.path.resolve())):
        raise BadInput("A name, path or option holds a line break or another control character.")
    click.echo(EXPORTS[kind](deployment), nl=False)


def _refuse_misspelt_flags(name: str, arguments: Sequence[str]) -> None:
    """Refuses a flag that looks like a misspelling of one of this command's own, or that comes before the recipe.

    Unknown flags are passed on to the server, so a misspelt one would otherwise fail only when the export is run.
    """
    own = [flag for parameter in export.params for flag in parameter.opts if flag.startswith("--")]
    for flag in (word.partition("=")[0] for word in (name, *arguments) if word.startswith("--")):
        if meant := difflib.get_close_matches(flag, own, n=1, cutoff=0.82):
            raise BadInput(f"No such option: {printable(flag)}. Did you mean {meant[0]}?")
    if name.startswith("-"):
        raise BadInput(f"Give the recipe's name before {printable(name.partition('=')[0])}.")


def _key_file(settings: Settings) -> str | None:
    """The key file's real path, if there is a key file. Links are resolved, as a link's target would not be mounted."""
    if not (given := settings.api_key_file or os.environ.get(f"{KEYS}_FILE", "").strip()):
        return None
    path = os.path.realpath(os.path.expanduser(given))
    if os.path.isdir(path):
        raise BadInput(f"{printable(path)} is a folder. Give the key file in it.")
    try:
        read_keys((), path)
    except BadInput as error:  # this command may run in a container that cannot see the file
        note = "The server starts only if it can use that file."
        click.echo(printable(f"The key file could not be checked from here: {error.message}. {note}"), err=True)
    return path


def _is_shared(host: str, key_file: str | None, settings: Settings, *, is_open: bool) -> bool:
    if is_open and (key_file or settings.require_keys):
        raise BadInput("--open cannot go with a key file, or with --harmony-require-keys.")
    has_keys = bool(key_file or os.environ.get(KEYS, "").strip())
    if not (is_open or has_keys or is_loopback(host)):
        note = f"Set {KEYS} where it starts, or export it with --harmony-api-key-file, or with --open."
        click.echo(f"This server listens on the network, so it does not start without keys. {note}", err=True)
    return not is_open and (has_keys or settings.require_keys or not is_loopback(host))


def _our_flags(variables: dict[str, str]) -> list[str]:
    words = []
    for option in (option for option in OPTIONS if option.variable in variables and option.name not in _KEY_SETTINGS):
        if option.name in _NOT_EXPORTED:
            raise BadInput(f"{option.flag} cannot be exported. {_NOT_EXPORTED[option.name]}")
        value = variables[option.variable].strip()
        words += [option.flag, str(_absolute_path(value))] if option.name == "capture" else [f"{option.flag}={value}"]
    return words


def _existing_paths(paths: list[str]) -> list[str]:
    for path in paths:
        if path.startswith(("/", ".", "~")) and not os.path.exists(path):
            click.echo(f"{printable(path)} is not here, so it is not mounted. The container must have it.", err=True)
    return [path for path in paths if os.path.exists(path)]


def _absolute_path(path: str | None) -> str | None:
    return os.path.abspath(os.path.expanduser(path)) if path else None


def _load(name: str) -> Recipe:
    try:
        return load_recipe(name)
    except CannotStart as error:
        raise BadInput(str(error)) from error


def _facts(one: Recipe) -> dict[str, Any]:
    names = ("name", "summary", "model", "draft", "image", "nodes", "ran_on_gpu", "flags", "settings")
    files = {"options": one.option_values, "options_file": one.options and str(one.options.path)}
    return {name: getattr(one, name) for name in names} | files
