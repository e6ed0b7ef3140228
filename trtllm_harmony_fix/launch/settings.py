"""The product's settings. Each is a flag `--harmony-NAME` and a variable `TRTLLM_HARMONY_NAME`."""

import difflib
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any


class SettingError(ValueError):
    pass


def nearest(word: str, known: Collection[str], *, listing: bool = True) -> str:
    """A sentence to follow the complaint about an unknown word."""
    close = difflib.get_close_matches(word, known, n=1)
    if close:
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(known)}." if listing else "Remove it."


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}, not {text!r}.")
        return text

    return parse


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"must be a whole number, 0 or more, not {text!r}.")
    return int(text)


def _count_or_all(text: str) -> int | None:
    if text != "all" and not (text.isascii() and text.isdigit()):
        raise ValueError(f"must be a whole number, 0 or more, or all, not {text!r}.")
    return None if text == "all" else int(text)


def _switch(text: str) -> bool:
    return _one_of("0", "1", "false", "true")(text.lower()) in ("1", "true")


def _hook_names(text: str) -> frozenset[str]:
    from ..base.catalogue import HOOKS

    known = [hook.name for hook in HOOKS]
    names = {name.strip() for name in text.split(",")} - {"", "none"}
    if unknown := sorted(names - {*known, "all"}):
        raise ValueError(f"names no hook {unknown[0]!r}. {nearest(unknown[0], [*known, 'all'])}")
    return frozenset(known if "all" in names else names)


@dataclass(frozen=True)
class Option:
    name: str
    metavar: str | None  # None for a switch
    parse: Callable[[str], Any]
    help: str
    in_recipes: bool = False

    @property
    def flag(self) -> str:
        return "--harmony-" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "TRTLLM_HARMONY_" + self.name.upper()


OPTIONS = (
    Option(
        "unfixed",
        "auto|reject|warn|exit",
        _one_of("auto", "reject", "warn", "exit"),
        "With speculation on and the hooks not in place: reject requests that carry tools, only warn, or do not start."
        " auto, the default, rejects unless the kernel is known to be fixed or not in use.",
        in_recipes=True,
    ),
    Option("skip", "NAME,...|all", _hook_names, "Leave these hooks off. The guard stays."),
    Option(
        "engine",
        "repair|no-speculation|stock",
        _one_of("repair", "no-speculation", "stock"),
        "Repair a defective attention kernel in memory (the default), turn speculation off, or leave the engine alone.",
        in_recipes=True,
    ),
    Option("resumes", "N", _count, "Resumes after damage, per turn. Default 2; 0 fails at once.", in_recipes=True),
    Option(
        "reasoning_effort",
        "low|medium|high",
        _one_of("low", "medium", "high"),
        "The effort for requests that name none. By default, low on chat and medium on the other routes.",
        in_recipes=True,
    ),
    Option(
        "hold_arguments",
        "N|all",
        _count_or_all,
        "Tokens of a call's arguments that are held before they stream. Default 64; all sends every call whole.",
        in_recipes=True,
    ),
    Option("keep_loops", None, _switch, "Never cut reasoning that repeats itself.", in_recipes=True),
    Option(
        "per_request",
        None,
        _switch,
        'Allow "speculation": false in a request, which then accepts no drafted token. For one-model Eagle3 or MTP.',
        in_recipes=True,
    ),
    Option("capture", "DIR", str, "Write each damaged turn there as a capture. Off by default."),
    Option("recipe", "NAME|FILE", str, "Take the model, flags and YAML from a recipe. Your own win."),
    Option("dry_run", None, _switch, "Run the checks, print the plan, and exit."),
)


@dataclass(frozen=True)
class Settings:
    unfixed: str = "auto"
    skip: frozenset[str] = frozenset()
    engine: str = "repair"
    resumes: int = 2
    reasoning_effort: str | None = None
    hold_arguments: int | None = 64
    keep_loops: bool = False
    per_request: bool = False
    capture: str | None = None
    recipe: str | None = None
    dry_run: bool = False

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
