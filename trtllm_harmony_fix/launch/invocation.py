"""What the owner asked for: the settings, and the command line and options with the recipe merged in."""

import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ..base.checkpoint import at_revision, is_gpt_oss
from . import merge
from .command_line import OPTIONS_FILE, CommandLine
from .findings import CannotStart, Finding
from .recipes import Recipe, draft_of, load_recipe
from .settings import Settings
from .yaml_file import YamlFile, check_options, read_yaml


@dataclass
class Invocation:
    settings: Settings
    arguments: list[str]  # for trtllm-serve; with a recipe, the options file is left out
    line: CommandLine | None  # None if the command is not to serve a model
    options: dict[str, Any] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    recipe: Recipe | None = None
    option_files: list[YamlFile] = field(default_factory=list)  # the file that takes precedence comes first

    @property
    def model(self) -> str | None:
        return self.line.model if self.line else None

    @property
    def revision(self) -> str | None:
        given = (self.line and self.line.flags.get("revision")) or self.options.get("revision")
        return str(given) if given else None

    @property
    def checkpoint(self) -> str | None:
        """The model's name or path, or the cached folder of the revision that was asked for.

        Use it to read its files.
        """
        return self.model and at_revision(self.model, self.revision)

    def place_of(self, option: tuple[str, ...]) -> str:
        """The file and line where an option is set, for a message.

        A key that came from a YAML anchor, or was renamed to fit the release, gets the line of its section.
        """
        paths = (option[:length] for length in range(len(option), 0, -1))
        return next((file.place(*path) for path in paths for file in self.option_files if file.line(*path)), "options")

    def place_of_flag(self, flag: str) -> str | None:
        """The file and line where the recipe sets this flag, or None if the recipe does not set it."""
        file, spellings = self.recipe and self.recipe.file, (flag, flag.lstrip("-"))
        return next((file.place("flags", key) for key in spellings if file and file.line("flags", key)), None)

    @property
    def engine_settings(self) -> dict[str, Any]:
        flags = {name: merge.scalar(value) for name, value in self.line.flags.items()} if self.line else {}
        # Upstream reads a quoted number or truth value as one.
        quoted = {name: merge.scalar(value) for name, value in self.options.items()}
        return flags | self.options | {name: value for name, value in quoted.items() if isinstance(value, int)}

    @property
    def is_gpt_oss(self) -> bool:
        """Whether the model is gpt-oss, for the checks that run before TensorRT-LLM is imported.

        The plan decides this again, from the arguments that the LLM is really given.
        """
        return bool(self.checkpoint) and is_gpt_oss(self.checkpoint)

    @property
    def names_a_download(self) -> bool:
        """Whether the model or its draft head is given by a Hugging Face name, and not as a folder."""
        return not all(map(os.path.isdir, filter(None, [self.model, draft_of(self.options)])))

    def upstream_arguments(self, known_options: Collection[str] = ()) -> list[str]:
        """The arguments to run trtllm-serve with.

        With a recipe, the merged options go in an unnamed temporary file, so that not even a crash leaves a file
        behind.
        """
        if not (self.recipe and self.options):
            return self.arguments
        with tempfile.TemporaryFile("w") as file:
            yaml.safe_dump(merge.fitted(self.options, self.recipe, known_options), file, sort_keys=False)
            descriptor = os.dup(file.fileno())
        return ["serve", f"--{OPTIONS_FILE}", f"/proc/{os.getpid()}/fd/{descriptor}", *self.arguments[1:]]


def read_invocation(arguments: Sequence[str] | None, environment: Mapping[str, str] = os.environ) -> Invocation:
    """Reads the settings, the command line, the recipe and the options file.

    If `arguments` is None, only the settings are read. A mistake in a file becomes a finding.
    """
    line = None if arguments is None else CommandLine.read(arguments)
    recipe, findings = None, []
    if line and (recipe_name := environment.get("TRTLLM_HARMONY_RECIPE", "").strip()):
        try:
            recipe = load_recipe(recipe_name)
        except CannotStart as error:
            findings.append(error.finding)
    settings = Settings.load(environment, recipe.settings if recipe else None)
    invocation = Invocation(settings, list(arguments or ()), line, findings=findings)
    if line:
        try:
            _read_options(invocation, line)
            if recipe:
                _apply_recipe(invocation, line, recipe, environment)
        except CannotStart as error:
            invocation.findings.append(error.finding)
    return invocation


def is_under_mpirun(environment: Mapping[str, str]) -> bool:
    return bool(environment.keys() & {"TLLM_SPAWN_PROXY_PROCESS", "OMPI_COMM_WORLD_SIZE"})


def _read_options(invocation: Invocation, line: CommandLine) -> None:
    if not isinstance(path := line.flags.get(OPTIONS_FILE), str):
        return
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path) or invocation.settings.recipe):
        invocation.findings.append(
            Finding("yaml", "ok", f"{path} can be read only once, so it is left to TensorRT-LLM.")
        )
        return
    file = read_yaml(Path(path))
    invocation.options = file.values
    invocation.option_files.append(file)
    invocation.findings += list(check_options(file)) or [Finding("yaml", "ok", f"{path} is valid YAML.")]


def _apply_recipe(invocation: Invocation, line: CommandLine, recipe: Recipe, environment: Mapping[str, str]) -> None:
    if recipe.options and not recipe.is_bundled:
        invocation.findings += check_options(recipe.options)
    invocation.option_files += filter(None, [recipe.options])
    model = [] if line.model else [recipe.model]
    flags = merge.recipe_flags(recipe, line.flags, invocation.options)
    invocation.arguments = ["serve", *model, *flags, *line.without_options_file]
    on_one_machine = not is_under_mpirun(environment)
    invocation.options = merge.merged_options(recipe, line.flags, invocation.options, on_one_machine=on_one_machine)
    invocation.line, invocation.recipe = CommandLine.read(invocation.arguments), recipe
    ran = "" if recipe.ran_on_gpu else " It has not been run on a GPU."
    invocation.findings.append(Finding("recipe", "ok", f"{recipe.name}.{ran}"))
