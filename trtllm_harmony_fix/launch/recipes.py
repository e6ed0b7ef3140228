"""A recipe: plain LLM-API options, with the model, image and flags that go with them. See docs/recipes.md."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base.data import data_folder
from ..base.terminal import shown
from .command_line import canonical
from .findings import CannotStart
from .settings import OPTIONS, nearest
from .yaml_file import YamlFile, read_yaml

FORMAT, VERSION = "trtllm-harmony-recipe", 1
DRAFT_KEYS = ("speculative_model_dir", "speculative_model")
RECOMMENDED = "gpt-oss-120b"
DEFAULT_IMAGE = "nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc13"
_TYPES = {
    **{"format": str, "version": int, "summary": str, "model": str, "image": str},
    **{"nodes": int, "ran_on_gpu": bool, "options": str, "flags": dict, "settings": dict},
}
_TYPE_NAMES = {str: "text", int: "a whole number", bool: "true or false", dict: "a mapping"}


@dataclass(frozen=True)
class Recipe:
    name: str
    is_bundled: bool
    file: YamlFile
    options: YamlFile | None
    model: str
    summary: str
    image: str
    nodes: int
    ran_on_gpu: bool
    flags: dict[str, Any]
    settings: dict[str, str]

    @property
    def option_values(self) -> dict[str, Any]:
        return self.options.values if self.options else {}

    @property
    def draft(self) -> str | None:
        return draft_of(self.option_values)


def draft_of(options: dict[str, Any]) -> str | None:
    speculation = options.get("speculative_config")
    names = [speculation.get(key) for key in DRAFT_KEYS] if isinstance(speculation, dict) else []
    return next((str(name) for name in names if name), None)


def bundled_names() -> list[str]:
    return sorted(path.parent.name for path in data_folder("recipes").glob("*/recipe.yml"))


def load_recipe(name_or_file: str) -> Recipe:
    is_bundled = name_or_file in bundled_names()
    path = data_folder("recipes") / name_or_file if is_bundled else Path(name_or_file)
    if not os.path.exists(path):
        raise CannotStart(
            "recipe", f"There is no recipe or file {name_or_file!r}.", nearest(name_or_file, bundled_names())
        )
    file = read_yaml(path / "recipe.yml" if path.is_dir() else path, "recipe")
    file.values = _as_meant(file.values)
    _validate(file)
    values = file.values
    return Recipe(
        name=file.path.resolve().parent.name if file.path.stem == "recipe" else file.path.stem,
        is_bundled=is_bundled,
        file=file,
        options=read_yaml(file.path.parent / values["options"], "recipe") if "options" in values else None,
        model=values["model"],
        summary=values.get("summary", ""),
        image=values.get("image", DEFAULT_IMAGE),
        nodes=values.get("nodes", 1),
        ran_on_gpu=values.get("ran_on_gpu", False),
        flags={str(flag).lstrip("-"): value for flag, value in values.get("flags", {}).items()},
        settings={name: str(value) for name, value in values.get("settings", {}).items()},
    )


def _as_meant(values: dict[str, Any]) -> dict[str, Any]:
    """A key with nothing under it is left out, and a quoted number is a number."""
    return {
        key: int(value) if _TYPES.get(key) is int and re.fullmatch(r"[0-9]{1,9}", str(value)) else value
        for key, value in values.items()
        if value is not None or key not in ("summary", "flags", "settings")
    }


def _validate(file: YamlFile) -> None:
    def refuse(key: tuple[str, ...], problem: str, advice: str = "See docs/recipes.md.") -> CannotStart:
        return CannotStart("recipe", f"{file.place(*key)}: {problem}.", advice)

    values, settings = file.values, {option.name: option for option in OPTIONS if option.in_recipes}
    if values.get("format") != FORMAT:
        advice = (
            "LLM-API options go in --extra_llm_api_options. `trtllm-harmony recipe show gpt-oss-120b` shows a recipe."
        )
        raise refuse(("format",), f"not a recipe, which has the line `format: {FORMAT}`", advice)
    if type(version := values.get("version")) is int and version != VERSION:
        raise refuse(("version",), f"recipe version {version} is not {VERSION}", "Upgrade trtllm-harmony-fix.")
    for path, line in file.repeats():
        raise CannotStart("recipe", f"{file.path}, line {line}: {shown(path[-1])} is given twice.", "Keep one.")
    for key, value in values.items():
        if key not in _TYPES:
            raise refuse((str(key),), f"a recipe has no key {key!r}", nearest(str(key), _TYPES))
        if type(value) is not _TYPES[key]:
            raise refuse((key,), f"{key} must be {_TYPE_NAMES[_TYPES[key]]}")
        if isinstance(value, str) and key != "summary" and not value.isprintable():
            raise refuse((key,), f"{key} holds a line break or another control character", "Write it on one line.")
    for key in ("version", "model", *values.keys() & {"options", "image"}):
        if not str(values.get(key, "")).strip():
            raise refuse((key,), f"{key} is missing or empty")
    if values.get("nodes", 1) < 1:
        raise refuse(("nodes",), "nodes must be 1 or more")
    flags: dict[str, object] = {}
    for flag, value in values.get("flags", {}).items():
        place = ("flags", str(flag))
        if not re.fullmatch(r"-*\w[\w-]*", str(flag)):
            raise refuse(place, f"{flag!r} is not the name of a flag", "Write it as in `max_batch_size: 4`.")
        if not isinstance(value, str | int | float) or "\0" in str(value):
            raise refuse(place, f"the flag {flag} must be text, a number, or true")
        if (earlier := flags.setdefault(canonical(str(flag).lstrip("-")), flag)) != flag:
            raise refuse(place, f"{flag} and {earlier} are the same flag", "Keep one.")
    for name, value in values.get("settings", {}).items():
        if name not in settings:
            raise refuse(("settings", str(name)), f"there is no setting {name!r}", nearest(str(name), settings))
        try:
            settings[name].parse(str(value))
        except ValueError as error:
            raise refuse(("settings", name), f"{name} {error}".rstrip(".")) from error
