"""A recipe: plain LLM-API options, with the model, image and flags that go with them. See docs/recipes.md."""

import contextlib
import os
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import pydantic
import yaml

from ..base.files import data_folder
from ..base.stored import BadStoredFile, StoredFile
from ..base.terminal import printable
from .command_line import canonical
from .findings import CannotStart
from .settings import OPTIONS, nearest
from .yaml_file import YamlFile, read_yaml

DRAFT_KEYS = ("speculative_model_dir", "speculative_model")
RECOMMENDED = "gpt-oss-120b"
DEFAULT_IMAGE = "nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc13"


def _one_line(text: str) -> str:
    if not (text.strip() and text.isprintable()):
        raise ValueError("must be one line of text, with no control character")
    return text


def _flag_name(name: object) -> str:
    if not re.fullmatch(r"-*\w[\w-]*", str(name)):
        raise ValueError("not the name of a flag. Write it as in `max_batch_size: 4`")
    return str(name).lstrip("-")


def _flag_value(value: object) -> object:
    if not isinstance(value, str | int | float) or "\0" in str(value):
        raise ValueError("must be text, a number, or true")
    return value


def _options_or_their_file(value: object) -> object:
    if not isinstance(value, dict | str):
        raise ValueError("must be the options, indented under this key, or the name of their file")
    return _one_line(value) if isinstance(value, str) else value


OneLine = Annotated[str, pydantic.AfterValidator(_one_line)]
FlagName = Annotated[str, pydantic.BeforeValidator(_flag_name)]
FlagValue = Annotated[Any, pydantic.AfterValidator(_flag_value)]


class RecipeFile(StoredFile, extra="forbid"):
    KIND = "a recipe"
    FORMAT = "trtllm-harmony-recipe"
    VERSION = 1

    model: OneLine
    summary: str = ""
    image: OneLine = DEFAULT_IMAGE
    nodes: pydantic.PositiveInt = 1
    ran_on_gpu: bool = False
    options: Annotated[Any, pydantic.AfterValidator(_options_or_their_file)] = None
    flags: dict[FlagName, FlagValue] = pydantic.Field({})
    settings: dict[str, Annotated[str, pydantic.BeforeValidator(str)]] = pydantic.Field({})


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
    def names_image(self) -> bool:
        """Whether the recipe asks for a particular image. If it does not, it runs on whichever image was built."""
        return bool(self.file.values.get("image"))

    @property
    def draft(self) -> str | None:
        return draft_of(self.option_values)

    def as_one_file(self) -> str:
        """The recipe as one YAML text, with its options file inlined. Comments are kept where the layout allows."""
        if not (self.options and isinstance(self.file.values["options"], str)):
            return self.file.text.rstrip()
        whole = self.file.values | {"options": self.options.values}
        options = textwrap.indent(self.options.text.rstrip(), "  ")
        text = re.sub(r"(?m)^options:.*$", lambda _: f"options:\n{options}", self.file.text)
        with contextlib.suppress(yaml.YAMLError):
            if yaml.safe_load(text) == whole:
                return text.rstrip()
        return yaml.safe_dump(whole, sort_keys=False).rstrip()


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
    try:
        keys = _checked_keys(file)
    except BadStoredFile as error:
        place = file.place(*map(str, error.keys[:2]))
        raise CannotStart("recipe", f"{place}: {error}.", _advice_on(str(error.keys[0]))) from error
    return Recipe(
        **keys.model_dump(exclude={"options"}),
        name=file.path.resolve().parent.name if file.path.stem == "recipe" else file.path.stem,
        is_bundled=is_bundled,
        file=file,
        options=_options(file, keys.options),
    )


def _options(file: YamlFile, given: str | dict[str, Any] | None) -> YamlFile | None:
    if isinstance(given, str):
        return read_yaml(file.path.parent / given, "recipe")
    return file.section("options") if given else None


def _checked_keys(file: YamlFile) -> RecipeFile:
    # A key with nothing under it counts as left out.
    keys = RecipeFile.from_json({key: value for key, value in file.values.items() if value is not None})
    for path, _ in file.repeats():
        if path[0] != "options" or len(path) == 1:  # among the options the last wins, as for TensorRT-LLM
            raise BadStoredFile(path, f"{printable(path[-1])} is given twice")
    spellings: dict[str, object] = {}
    for flag in file.values.get("flags") or ():
        if (earlier := spellings.setdefault(canonical(_flag_name(flag)), flag)) != flag:
            raise BadStoredFile(("flags", flag), f"{flag} and {earlier} are the same flag")
    for name, value in keys.settings.items():
        try:
            _check_setting(name, value)
        except ValueError as error:
            raise BadStoredFile(("settings", name), str(error).rstrip(".")) from error
    return keys


def _advice_on(key: str) -> str:
    if key == "format":
        return "LLM-API options go in --extra_llm_api_options."
    known = ["version", *RecipeFile.model_fields]
    return "See docs/recipes.md." if key in known else nearest(key, known)


def _check_setting(name: str, value: str) -> None:
    settings = {option.name: option for option in OPTIONS if option.in_recipes}
    if name not in settings:
        raise ValueError(f"there is no setting {name!r}. {nearest(name, settings)}")
    try:
        settings[name].parse(value)
    except ValueError as error:
        raise ValueError(f"{name} {error}") from error
