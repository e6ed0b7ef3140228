"""The files and folders that a start names, and where its container must see them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..base.files import BadInput
from ..launch.command_line import OPTIONS_FILE, CommandLine
from ..launch.recipes import Recipe
from ..launch.yaml_file import MAX_DEPTH, read_yaml

_NAMES_A_PATH = re.compile(rf"(.*_)?(model|tokenizer|template|dirs?|path|file|load_balancer)|{OPTIONS_FILE}")


class Mount(NamedTuple):
    source: str
    target: str
    is_writable: bool = False

    def __str__(self) -> str:
        if ":" in self.source:
            raise BadInput(f"Docker cannot mount {self.source}, because its path has a colon.")
        return f"{self.source}:{self.target}{'' if self.is_writable else ':ro'}"


def named_paths(recipe: Recipe, arguments: Sequence[str]) -> list[str]:
    """Each value in the recipe and the arguments that may be a path, as written. Some may be Hugging Face names."""
    line = CommandLine.read(arguments) or CommandLine()
    # Each flag is read by itself, since a flag may be given several times.
    each_flag = [CommandLine.read(arguments[at : at + 2]) for at, word in enumerate(arguments) if word.startswith("--")]
    settings = [{"model": line.model or recipe.model}, recipe.flags, recipe.option_values]
    settings += [one.flags for one in each_flag if one]
    if isinstance(options := line.flags.get(OPTIONS_FILE), str):
        if not os.path.isfile(options):
            raise BadInput(f"{options} is not a file, so it cannot be mounted.")
        settings.append(read_yaml(Path(options)).values)
    return list(dict.fromkeys(_paths_in(settings, "", 0)))


def _paths_in(value: Any, name: str, depth: int) -> Iterator[str]:
    if isinstance(value, str) and _NAMES_A_PATH.fullmatch(name):
        yield value
    elif isinstance(value, list | Mapping) and depth <= MAX_DEPTH and name != "env_overrides":
        for key, item in value.items() if isinstance(value, Mapping) else ((name, item) for item in value):
            yield from _paths_in(item, str(key), depth + 1)


def mount_at_same_path(path: str) -> Mount:
    """Mounts a file or folder at the path that it has on the host, so that no flag or file has to be rewritten."""
    whole = Path(os.path.abspath(path))
    if whole.parent.name == "snapshots":  # a snapshot's files are links into the rest of the model's cache folder
        whole = whole.parent.parent
    return Mount(str(whole), str(whole))


def recipe_mount(recipe: Recipe) -> Mount:
    file, options = recipe.file.path.resolve(), recipe.file.values.get("options")
    if not isinstance(options, str):
        return Mount(str(file), f"/recipe/{file.name}")
    if os.path.isabs(options) or not (file.parent / options).resolve().is_relative_to(file.parent):
        place = recipe.file.place("options")
        raise BadInput(f"{place}: only the recipe's folder is mounted. Give a relative path inside it.")
    return Mount(str(file.parent), "/recipe")
