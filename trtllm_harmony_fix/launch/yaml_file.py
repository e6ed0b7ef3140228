"""Reads a YAML file as upstream does, and explains the usual mistakes by their line."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..base.files import line_of
from ..base.terminal import printable
from .findings import CannotStart, Finding

MAX_DEPTH = 4  # deeper than any option; the limit ends the walk of YAML that refers to itself


@dataclass
class YamlFile:
    path: Path
    text: str
    values: dict[str, Any]
    keys: list[tuple[tuple[str, ...], int]]  # each key's path from the top, and its line

    def line(self, *key: str) -> int | None:
        return next((line for path, line in reversed(self.keys) if path == key), None)

    def place(self, *key: str) -> str:
        return f"{self.path}, line {line}" if (line := self.line(*key)) else str(self.path)

    def section(self, key: str) -> "YamlFile":
        keys = [(path[1:], line) for path, line in self.keys if path[0] == key and path[1:]]
        return YamlFile(self.path, self.text, self.values[key], keys)

    def repeats(self) -> list[tuple[tuple[str, ...], int]]:
        """Each key that has been given before, with its line."""
        seen, repeats = set(), []
        for path, line in self.keys:
            if path in seen and path[-1] != "<<":
                repeats.append((path, line))
            seen.add(path)
        return repeats


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError, AttributeError, IndexError) as error:  # PyYAML gives these errors no line
            problem = f"{str(node.value)[:40]} looks like a YAML {node.tag.rpartition(':')[2]}, but is not a valid one"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error


def read_yaml(path: Path, check: str = "yaml") -> YamlFile:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CannotStart(check, f"{path}, line {line_of(error)}: not UTF-8 text.", "Save it as UTF-8.") from error
    except (OSError, ValueError) as error:
        message = f"{printable(path)}: {getattr(error, 'strerror', None) or error}."
        raise CannotStart(check, message, "Check the path, as the container sees it.") from error
    try:
        values, root = yaml.load(text, _Loader), yaml.compose(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise _syntax_error(check, path, text, error) from error
    if not isinstance(values, dict | None):
        raise CannotStart(check, f"{path}, line 1: not a mapping.", "Write `key: value` lines, with that space.")
    return YamlFile(path, text, values or {}, list(_keys(root)))


def _syntax_error(check: str, path: Path, text: str, error: Exception) -> CannotStart:
    mark = getattr(error, "problem_mark", None)
    line = mark.line + 1 if mark else text.count("\n", 0, getattr(error, "position", 0)) + 1
    cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
    return CannotStart(check, f"{path}, line {line}: {cause}.", "Check the spaces and quotes there and just above.")


def _keys(node: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], int]]:
    if isinstance(node, yaml.MappingNode) and len(above) < MAX_DEPTH:
        for key, value in node.value:
            yield (*above, str(key.value)), key.start_mark.line + 1
            yield from _keys(value, (*above, str(key.value)))


def check_options(file: YamlFile) -> Iterator[Finding]:
    """Reports mistakes that are valid YAML, such as a repeated key. TensorRT-LLM judges what keys and values mean."""
    repeats = set(file.repeats())
    if not file.values:
        yield Finding(
            "yaml", "warning", f"{file.path} sets nothing, which some releases refuse.", "Leave the flag out."
        )
    for path, line in file.keys:
        place, key = f"{file.path}, line {line}", path[-1]
        if "\xa0" in key:  # PyYAML silently takes a no-break space as part of the key
            yield Finding("yaml", "error", f"{place}: a no-break space, as from a web page.", "Use plain spaces.")
        elif (path, line) in repeats:
            yield Finding("yaml", "warning", f"{place}: {key} is given twice, and the last wins.", "Keep one.")
