"""Writes the user's arguments as a recipe for any draft length.

The trials and the winner's recipe are written the same way, so that recipe starts what was measured.
"""

import collections
import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..base.checkpoint import local_folder
from ..base.files import READABLE_BY_ALL, BadInput, write_file
from ..base.speculation import Speculation
from ..launch.access import readable_keys
from ..launch.command_line import CommandLine, canonical
from ..launch.engine_settings import SPECULATION
from ..launch.invocation import Invocation, is_under_mpirun
from ..launch.recipes import DRAFT_KEYS, RECOMMENDED, RecipeFile, draft_of
from ..launch.redaction import REMOVED, Redactor
from ..launch.settings import OPTIONS


class Start:
    def __init__(self, invocation: Invocation, environment: Mapping[str, str]) -> None:
        """`environment` has our flags in it, as variables. Raises BadInput for a start that cannot be tuned."""
        recipe = invocation.recipe
        if not (invocation.line and invocation.line.model):
            raise BadInput(f"Give a model and its options, or --harmony-recipe {RECOMMENDED}-eagle3-agents.")
        if not (draft := draft_of(invocation.options)) or invocation.settings.engine == "no-speculation":
            raise BadInput(
                "These arguments use no draft model, so there is no draft length to tune. "
                f"Try --harmony-recipe {RECOMMENDED}-eagle3-agents."
            )
        if (recipe and recipe.nodes > 1) or is_under_mpirun(environment):
            raise BadInput(
                "tune starts and stops the server itself, which it can do only on one machine, without mpirun."
            )
        if invocation.settings.dry_run:
            raise BadInput("tune needs real starts, so leave out --harmony-dry-run.")
        self.api_key = next(iter(readable_keys(invocation.settings)), None)
        speculation = Speculation.of(invocation.options)
        self.draft_length = speculation.draft_length if speculation else None
        self._options = copy.deepcopy(invocation.options)
        if recipe and recipe.draft and draft == str(local_folder(recipe.draft)):
            draft = recipe.draft  # keep the draft's name, and not its present folder in this machine's cache
        for key in self._options[SPECULATION].keys() & DRAFT_KEYS:
            self._options[SPECULATION][key] = _absolute_if_path(draft)

        given = {option: text for option in OPTIONS if (text := environment.get(option.variable, "").strip())}
        settings = {option.name: text for option, text in given.items() if option.in_recipes}
        self._keys: dict[str, Any] = {"model": _absolute_if_path(invocation.line.model)}
        self._keys |= {"image": recipe.image} if recipe and recipe.names_image else {}
        self._keys |= {"flags": _flags(invocation.line), "settings": (recipe.settings if recipe else {}) | settings}
        self.flags_left_out = [option.flag for option in given if not option.in_recipes and option.name != "recipe"]
        self.environment = {
            name: value
            for name, value in environment.items()
            if not any(option.variable == name and option.in_recipes for option in OPTIONS)
        }
        # The tuner sends requests with no pause between them, so reading ahead would only make some of them wait.
        self._skipped = sorted(invocation.settings.skip)
        self.environment["TRTLLM_HARMONY_SKIP"] = ",".join([*self._skipped, "read-ahead"])
        self.redactor = Redactor(environment)

    def described(self) -> dict[str, Any]:
        """The model, flags and options that affect the measurements, without secrets."""
        options = self._options_at(1)
        del options[SPECULATION]["max_draft_len"]
        flags = {flag: value for flag, value in self._keys["flags"].items() if flag not in ("host", "port")}
        facts = self._keys | {"flags": flags, "options": options} | ({"skip": self._skipped} if self._skipped else {})
        return self.redactor.options(facts)

    def options_to_save(self, draft_length: int) -> dict[str, Any]:
        return self.redactor.options(self._keys["flags"] | self._options_at(draft_length))

    def write_recipe(self, folder: Path, draft_length: int) -> None:
        """Writes the recipe for one trial.

        `folder` must be private, as the recipe keeps any secrets in the user's options.
        """
        _write(folder, self._keys, self._options_at(draft_length))

    def write_winner(self, folder: Path, draft_length: int, *, ran_on_gpu: bool) -> list[str]:
        """Writes the winner's recipe without secrets.

        Returns the names of the keys that were left out for holding one.
        """
        left_out: list[str] = []

        def public(mapping: Mapping[str, Any]) -> dict[str, Any]:
            kept = {}
            for key, value in mapping.items():
                if isinstance(value, dict):
                    kept[key] = public(value)
                elif self.redactor.value("", str(key)) == REMOVED:
                    left_out.append(str(key))
                else:
                    kept[key] = value
            return kept

        choice = f"Draft length {draft_length}" if draft_length else "No speculation"
        about = {"summary": f"{choice}, as trtllm-harmony tune chose.", "ran_on_gpu": ran_on_gpu}
        _write(folder, about | public(self._keys), public(self._options_at(draft_length)))
        return left_out

    def _options_at(self, draft_length: int) -> dict[str, Any]:
        options = copy.deepcopy(self._options)
        options[SPECULATION]["max_draft_len"] = draft_length
        return {key: value for key, value in options.items() if draft_length or key != SPECULATION}


def _flags(line: CommandLine) -> dict[str, Any]:
    """The command line's flags for a recipe.

    They keep the user's spellings, since releases differ in which they take.
    """
    spellings = [word[2:].partition("=")[0] for word in line.without_options_file if word.startswith("--")]
    for flag, count in collections.Counter(map(canonical, spellings)).items():
        if count > 1:
            raise BadInput(f"--{flag} is given {count} times, and a recipe can hold it only once.")
    values = {flag: line.flags[canonical(flag)] for flag in spellings}
    return {flag: value if isinstance(value, bool) else _flag_value(value) for flag, value in values.items()}


def _flag_value(text: str) -> str | int:
    if re.fullmatch(r"0|[1-9][0-9]*", text):
        return int(text)
    return _absolute_if_path(text) if "/" in text else text


def _absolute_if_path(name_or_path: str) -> str:
    return os.path.abspath(name_or_path) if os.path.exists(name_or_path) else name_or_path


def _write(folder: Path, keys: dict[str, Any], options: dict[str, Any]) -> None:
    recipe = {"format": RecipeFile.FORMAT, "version": RecipeFile.VERSION, **keys}
    if options:
        write_file(folder / "options.yml", yaml.safe_dump(options, sort_keys=False), READABLE_BY_ALL)
        recipe["options"] = "options.yml"
    write_file(folder / "recipe.yml", yaml.safe_dump(recipe, sort_keys=False), READABLE_BY_ALL)
