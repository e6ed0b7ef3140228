"""The product's settings. Each is a flag `--harmony-NAME` and a variable `TRTLLM_HARMONY_NAME`."""

import difflib
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any


class SettingError(ValueError):
    pass


def nearest(word: str, known: Collection[str]) -> str:
    """A sentence to follow the complaint about an unknown word."""
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."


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


def _hook_names(text: str) -> frozenset[str]:
    from .catalogue import HOOKS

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
    ),
    Option("skip", "NAME,...|all", _hook_names, "Leave these hooks off. The guard stays."),
    Option(
        "engine",
        "repair|no-speculation|stock",
        _one_of("repair", "no-speculation", "stock"),
        "Repair a defective attention kernel in memory (the default), turn speculation off, or leave the engine alone.",
    ),
    Option("resumes", "N", _count, "Resumes after damage, per turn. Default 2; 0 fails at once."),
    Option(
        "reasoning_effort",
        "low|medium|high",
        _one_of("low", "medium", "high"),
        "The effort for requests that name none. By default TensorRT-LLM decides (low, on chat).",
    ),
)


@dataclass(frozen=True)
class Settings:
    unfixed: str = "auto"
    skip: frozenset[str] = frozenset()
    engine: str = "repair"
    resumes: int = 2
    reasoning_effort: str | None = None

    @classmethod
    def load(cls, environment: Mapping[str, str] = os.environ) -> "Settings":
        values = {}
        for option in OPTIONS:
            if text := environment.get(option.variable, "").strip():
                try:
                    values[option.name] = option.parse(text)
                except ValueError as error:
                    raise SettingError(f"{option.flag} ({option.variable}) {error}") from None
        return cls(**values)
