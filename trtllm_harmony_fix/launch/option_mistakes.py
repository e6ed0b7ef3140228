"""Traces TensorRT-LLM's refusal of a start to the keys at fault. It only explains: the verdict is upstream's."""

import difflib
import re
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pydantic

from ..base.terminal import clipped, printable
from .findings import Finding
from .invocation import Invocation
from .yaml_file import MAX_DEPTH

OptionPath = tuple[str, ...]
Given = dict[OptionPath, Any]
_MAX_FINDINGS = 20


class KnownOptions(NamedTuple):
    paths: list[OptionPath]
    flags: list[str]

    def under(self, section: OptionPath) -> list[str]:
        return [path[-1] for path in self.paths if path[:-1] == section]


def option_mistakes(error: Exception, invocation: Invocation, known: KnownOptions) -> list[Finding]:
    """A finding for each option that upstream's error can be traced to. The list is empty if there is none."""
    given = dict(_flattened(invocation.options, ()))
    mistakes = dict(_unknown_keys(given, known, _words(str(error))))
    # An error that names a misplaced key is not about the same key in its right place.
    misplaced = {path[-1] for path in mistakes}
    suspects = {path: value for path, value in given.items() if path in mistakes or path[-1] not in misplaced}
    for path, problem in _refused_keys(error, suspects):
        if known.under(path) and not isinstance(given[path], Mapping):
            mistakes.setdefault(path, ("must have options under it.", "Indent them, or remove the key."))
        else:
            mistakes.setdefault(path, (f"is refused: {problem}.", "Correct it, or remove it."))
    return [
        Finding("yaml", "error", printable(f"{invocation.place_of(path)}: {'.'.join(path)} {problem}"), advice)
        for path, (problem, advice) in sorted(mistakes.items(), key=lambda item: list(given).index(item[0]))
    ][:_MAX_FINDINGS]


def cause_of(error: BaseException) -> str:
    """The error's message in one line.

    The input values that pydantic would quote are left out, as they may be secrets.
    """
    if isinstance(error, pydantic.ValidationError):
        first = error.errors()[0]
        return ": ".join([*map(str, first["loc"][-1:]), _problem(first)])
    # A bare `assert` has no message, so its line of source is shown instead.
    return clipped(" ".join(str(error).split()).rstrip(".") or _failing_line(error) or type(error).__name__, 400)


def _flattened(options: Mapping[Any, Any], above: OptionPath) -> Iterator[tuple[OptionPath, Any]]:
    for key, value in options.items():
        yield (path := (*above, str(key))), value
        if isinstance(value, Mapping) and len(path) < MAX_DEPTH:
            yield from _flattened(value, path)


def _unknown_keys(given: Given, known: KnownOptions, named: set[str]) -> Iterator[tuple[OptionPath, tuple[str, str]]]:
    """Each given key that this release does not know, with the problem and the advice.

    Upstream's error names only the first, and `named` has that error's words. Any other unknown key is reported only if
    it looks misplaced or misspelt, because trtllm-serve may read it itself.
    """
    for path in given:
        section, key = path[:-1], path[-1]
        if path in known.paths or not known.under(section):
            continue
        if homes := [other[:-1] for other in known.paths if other[-1] == key]:
            places = " or ".join(map(_section_name, sorted(homes, key=len)[:2]))
            yield path, ("is in the wrong place.", f"It belongs {places}.")
        elif key in named and f"--{key}" in known.flags:
            yield path, ("is a flag, not an option.", f"Give it as --{key}, or under a recipe's `flags`.")
        elif (advice := _spelling(path, known)) or key in named:
            yield path, ("is not an option of this release.", advice or "Remove it.")


def _spelling(path: OptionPath, known: KnownOptions) -> str | None:
    if near := difflib.get_close_matches(path[-1], known.under(path[:-1]), n=1, cutoff=0.8):
        return f"Did you mean {near[0]}?"
    sections = {other[-1]: other[:-1] for other in sorted(known.paths, key=len, reverse=True)}
    near = difflib.get_close_matches(path[-1], sections, n=1, cutoff=0.8)
    return f"Did you mean {near[0]}, {_section_name(sections[near[0]])}?" if near else None


def _section_name(section: OptionPath) -> str:
    return f"under {'.'.join(section)}" if section else "at the top level"


def _refused_keys(error: Exception, given: Given) -> Iterator[tuple[OptionPath, str]]:
    if not isinstance(error, pydantic.ValidationError):
        yield from ((path, cause_of(error)) for path in _keys_blamed_by(error, given))
        return
    for mistake in error.errors():
        # A section may have been checked by itself, so `loc` need not start at the top.
        paths = [path for path, value in given.items() if path[-1] in mistake["loc"] and value == mistake["input"]]
        if not paths and isinstance(cause := mistake.get("ctx", {}).get("error"), Exception):
            paths = _keys_blamed_by(cause, given)
        yield from ((path, _problem(mistake)) for path in paths[-1:])


def _keys_blamed_by(error: Exception, given: Given) -> list[OptionPath]:
    """Guesses which option caused an error that gives no location. Returns a list of one path, or an empty list.

    It looks in turn for a key that the message names, a key whose value ends the message, a key on the failing line of
    source, and a key held by a local variable of the last two frames. Of several matches, the most deeply nested wins.
    """
    message = _words(str(error))
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-2:]
    at_work = {value for frame in frames for value in frame.f_locals.values() if isinstance(value, str)}
    for paths in (
        # A key with no underscore, such as `backend`, could be an ordinary word of the message.
        [path for path in given if path[-1] in message and "_" in path[-1]],
        [path for path, value in given.items() if isinstance(value, str) and str(error).endswith(f": {value}")],
        [path for path in given if path[-1] in _words(_failing_line(error))],
        [path for path in given if path[-1] in at_work],
    ):
        if paths:
            return [max(paths, key=len)]
    return []


def _problem(mistake: Mapping[str, Any]) -> str:
    cause = mistake.get("ctx", {}).get("error")
    return cause_of(cause) if isinstance(cause, Exception) else str(mistake["msg"])


def _failing_line(error: BaseException) -> str:
    return "".join(frame.line or "" for frame in traceback.extract_tb(error.__traceback__, limit=-1))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text)) | set(text.split())
