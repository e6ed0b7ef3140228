"""Separates our `--harmony-*` flags from the arguments of `trtllm-serve`."""

import os
import re
from collections.abc import Mapping, Sequence

import click

from ..base.files import BadInput
from ..launch.command_line import CommandLine
from ..launch.invocation import Invocation, read_invocation
from ..launch.settings import OPTIONS, SettingError, nearest

PASS_THROUGH = {"ignore_unknown_options": True}
SERVE = click.Command(
    "trtllm-harmony-serve",
    params=list(OPTIONS),
    add_help_option=False,
    options_metavar="[serve] MODEL [trtllm-serve options] [--harmony-* options]",
    help="""Run trtllm-serve so that a gpt-oss tool call is never lost in silence and never invented.

    Every argument and subcommand of trtllm-serve works here; `trtllm-harmony-serve serve --help` lists them too.
    Each flag below is also a variable, such as TRTLLM_HARMONY_UNFIXED. The flag wins.""",
)
_LISTS = ("api_key", "allow_origin")  # these flags add up when they are repeated
_BY_FLAG = {option.flag: option for option in OPTIONS}


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Upstream's arguments, in order, and the variables that our flags set."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    parser = SERVE.make_parser(click.Context(SERVE, ignore_unknown_options=True))
    try:
        values, upstream, _ = parser.parse_args(
            _with_lists_joined([_normalised_flag(word) for word in arguments[:end]])
        )
    except click.UsageError as error:
        raise SettingError(error.message) from error
    variables = {option.variable: values[option.name] for option in OPTIONS if option.name in values}
    for option in OPTIONS:
        if not (value := variables.get(option.variable, "-").strip()) or value.startswith("--"):
            raise SettingError(f"{option.flag} needs a value: {option.metavar or '0|1'}.")
    return [*upstream, *arguments[end:]], variables


def _normalised_flag(word: str) -> str:
    """Rewrites one of our flags in its standard form: underscores become hyphens, and an on/off flag gets `=1`."""
    if not word.startswith("--harmony"):
        return word
    flag, equals, value = word.partition("=")
    if not (option := _BY_FLAG.get(flag.replace("_", "-"))):
        flag = re.split(r"[^\w-]", flag)[0]  # the rest of the word may be an API key, so it is not shown
        raise SettingError(f"No such option: {flag}. {nearest(flag, _BY_FLAG)}")
    return f"{option.flag}{equals}{value}" if equals or option.metavar else f"{option.flag}=1"


def _with_lists_joined(words: list[str]) -> list[str]:
    """Joins the repeats of each list flag into one flag, with commas between its items.

    A second item after a space is refused here, because upstream's error about it would print an API key.
    """
    kept: list[str] = []
    lists: dict[str, list[str]] = {}
    while words:
        flag, equals, value = (word := words.pop(0)).partition("=")
        if flag not in _BY_FLAG or _BY_FLAG[flag].name not in _LISTS:
            kept.append(word)
            continue
        if not equals and words and not words[0].startswith("--"):
            value = words.pop(0)
        if not value.strip():
            raise SettingError(f"{flag} needs a value: {_BY_FLAG[flag].metavar}.")
        has_model = (line := CommandLine.read(kept)) and line.model
        if words and not words[0].startswith("-") and (has_model or value.endswith(",")):
            raise SettingError(f"{flag} takes one word. Put a comma, and no space, between its items.")
        lists.setdefault(flag, []).append(value)
    return [*(f"{flag}={','.join(values)}" for flag, values in lists.items()), *kept]


def invocation_of(arguments: Sequence[str], environment: Mapping[str, str] = os.environ) -> Invocation:
    try:
        upstream, variables = split_arguments(arguments)
        invocation = read_invocation(upstream, {**environment, **variables})
    except SettingError as error:
        raise BadInput(str(error)) from error
    if (
        invocation.line
        and upstream
        and not (invocation.line.model or invocation.settings.recipe or invocation.findings)
    ):
        raise BadInput(f"{' '.join(upstream)}: not an option of this command, and no model or recipe is given.")
    return invocation
