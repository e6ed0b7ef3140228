"""The product's settings. Each is a flag `--harmony-NAME` and a variable `TRTLLM_HARMONY_NAME`."""

import difflib
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import click

from ..base.catalogue import FEATURES
from ..base.keys import problem_with
from ..base.origins import normal_origin


class SettingError(ValueError):
    pass


def nearest(word: str, known: Collection[str]) -> str:
    """A sentence that suggests the closest known word, or lists them all. It follows an error about an unknown word."""
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."


@dataclass(frozen=True)
class Settings:
    unfixed: str = "auto"
    skip: frozenset[str] = frozenset()
    engine: str = "repair"
    resumes: int = 2
    reasoning_effort: str | None = None
    hold_arguments: int | None = 64  # None holds back a call's arguments until the call is complete
    keep_loops: bool = False
    per_request: bool = False
    api_key: tuple[str, ...] = field(default=(), repr=False)
    api_key_file: str | None = None
    require_keys: bool = False
    allow_origin: tuple[str, ...] = ()
    capture: str | None = None
    recipe: str | None = None
    stall_seconds: int = 600
    dry_run: bool = False

    @property
    def has_keys(self) -> bool:
        return bool(self.api_key or self.api_key_file)

    @property
    def has_several_keys(self) -> bool:
        """Whether there can be more than one key. A key file always counts, since it can gain keys at any time."""
        return len(self.api_key) > 1 or bool(self.api_key_file)

    @classmethod
    def load(
        cls, environment: Mapping[str, str] = os.environ, from_recipe: Mapping[str, str] | None = None
    ) -> "Settings":
        values = {}
        for option in OPTIONS:
            if text := environment.get(option.variable, "").strip() or (from_recipe or {}).get(option.name):
                try:
                    values[option.name] = option.parse(text)
                except ValueError as error:
                    raise SettingError(f"{option.flag} ({option.variable}) {error}") from None
        return cls(**values)


class Option(click.Option):
    name: str

    def __init__(
        self, name: str, kind: Any, help: str, *, metavar: str = "", expects: str = "", in_recipes: bool = False
    ) -> None:
        self.flag, self.variable = f"--harmony-{name.replace('_', '-')}", f"TRTLLM_HARMONY_{name.upper()}"
        if isinstance(kind, click.Choice):
            metavar, expects = "|".join(kind.choices), f"one of {', '.join(kind.choices)}"
        super().__init__([self.flag, name], type=kind, metavar=metavar, help=help)
        self.expects, self.in_recipes = "1 or 0" if kind is bool else expects, in_recipes

    def parse(self, text: str) -> Any:
        """Converts the text to the setting's value. Raises ValueError, whose message can follow the setting's name."""
        try:
            return self.type.convert(text, self, None)
        except click.BadParameter as error:
            raise ValueError(f"must be {self.expects}, not {text!r}." if self.expects else error.message) from None


_COUNT, _A_COUNT = click.IntRange(min=0), "a whole number, 0 or more"


def _count_or_all(text: Any) -> int | None:
    return None if text == "all" else int(_COUNT.convert(text, None, None))


def _skipped_names(text: str) -> frozenset[str]:
    known = [name for name, feature in FEATURES.items() if feature.can_be_skipped]
    names = {name.strip() for name in text.split(",")} - {"", "none"}
    if unknown := sorted(names - {*known, "all"}):
        raise ValueError(f"names no hook or switch {unknown[0]!r}. {nearest(unknown[0], [*known, 'all'])}")
    return frozenset(known if "all" in names else names)


def _items(text: str) -> tuple[str, ...]:
    items = tuple(dict.fromkeys(item.strip() for item in re.split(r"[,\n]", text) if item.strip()))
    if not items:
        raise ValueError("holds nothing but commas.")
    return items


def _keys(text: str) -> tuple[str, ...]:
    """Parses a list of API keys. No error message quotes the text, because it is secret."""
    for key in (keys := _items(text)):
        if problem := problem_with(key):
            raise ValueError(f"{problem} Put a comma between two keys." if " " in key else problem)
    return keys


def _origins(text: str) -> tuple[str, ...]:
    return tuple(map(normal_origin, _items(text)))


OPTIONS = (
    Option(
        "unfixed",
        click.Choice(["auto", "reject", "warn", "exit"]),
        "Where TensorRT-LLM answers a route itself: reject requests that carry tools, or only warn. auto, the default,"
        " rejects them under speculation. exit does not start if speculation is on and our routes are not in place.",
        in_recipes=True,
    ),
    Option("skip", _skipped_names, "Leave these hooks and switches off. The guard stays.", metavar="NAME,...|all"),
    Option(
        "engine",
        click.Choice(["repair", "no-speculation", "stock"]),
        "Repair a defective attention kernel in memory (the default), turn speculation off, or leave the engine alone.",
        in_recipes=True,
    ),
    Option(
        "resumes",
        _COUNT,
        "Resumes after damage, per turn. Default 2; 0 fails at once. Asking again about a doubtful call uses none.",
        metavar="N",
        expects=_A_COUNT,
        in_recipes=True,
    ),
    Option(
        "reasoning_effort",
        click.Choice(["low", "medium", "high"]),
        "The effort for requests that name none. By default, low on chat and medium on the other routes.",
        in_recipes=True,
    ),
    Option(
        "hold_arguments",
        _count_or_all,
        "Tokens of a call's arguments that are held before they stream. Default 64; all sends every call whole.",
        metavar="N|all",
        expects=f"{_A_COUNT}, or all",
        in_recipes=True,
    ),
    Option("keep_loops", bool, "Never cut reasoning that repeats itself.", in_recipes=True),
    Option(
        "per_request",
        bool,
        'Allow "speculation": false in a request, which then accepts no drafted token. For one-model Eagle3 or MTP.',
        in_recipes=True,
    ),
    Option("api_key", _keys, "Every route but /health needs one of these keys.", metavar="KEY,..."),
    Option(
        "api_key_file",
        os.path.expanduser,
        "More keys, one a line, as KEY or NAME KEY. Changes take effect within five seconds, with no restart.",
        metavar="FILE",
    ),
    Option("require_keys", bool, "Do not start without a key. The export of a shared server sets it."),
    Option(
        "allow_origin",
        _origins,
        "Web pages that may call the server, beyond those on localhost, such as https://chat.example.com.",
        metavar="ORIGIN,...",
    ),
    Option(
        "stall_seconds",
        _COUNT,
        "Exit if the engine has work and takes no step for this long. Default 600; 0 turns the limit off.",
        metavar="N",
        expects=_A_COUNT,
        in_recipes=True,
    ),
    Option("capture", str, "Write each damaged turn there as a capture. Off by default.", metavar="DIR"),
    Option("recipe", str, "Take the model, flags and YAML from a recipe. Your own win.", metavar="NAME|FILE"),
    Option("dry_run", bool, "Run the checks, print the plan, and exit."),
)
