"""Reads the files that users hand us. Whatever cannot be read is named by file, line and cause."""

import codecs
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from .atomic import write_atomically


class BadInput(click.ClickException):
    exit_code = 2

    @classmethod
    def at(cls, path: Path, line: int | None, cause: str) -> "BadInput":
        return cls(f"{path}, line {line}: {cause}" if line else f"{path}: {cause}")


def read_text(path: Path) -> str:
    """The file's text, with no byte-order mark and with plain newlines. `-` is standard input."""
    try:
        raw = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise BadInput.at(path, None, error.strerror or str(error)) from error
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise BadInput.at(path, raw.count(b"\n", 0, error.start) + 1, f"not {encoding.upper()} text") from error
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise BadInput.at(path, 1, "the file is empty")
    return text


def json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each JSON value in the text, with the line that it starts on. They may span lines or stand one to a line."""
    decoder, position, line, counted = json.JSONDecoder(), 0, 1, 0
    while True:
        while text[position : position + 1] in (" ", "\t", "\n", "\ufeff"):
            position += 1
        if position == len(text):
            return
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            # A line that was cut short fails only where the next one begins.
            spans_lines = text[position:].partition("\n")[0].strip() in ("{", "[") or text[position] == "["
            raise BadInput.at(path, error.lineno if spans_lines else line, f"not valid JSON: {error.msg}") from error
        except (RecursionError, ValueError) as error:
            raise BadInput.at(path, line, "the JSON is nested too deeply, or holds too long a number") from error
        yield line, value


def read_json(path: Path) -> tuple[int, Any]:
    first, *more = list(json_values(path, read_text(path))) or [(1, None)]
    if more:
        raise BadInput.at(path, more[0][0], "there is more after the first JSON value")
    return first


def write_file(path: Path, text: str) -> None:
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_text(text, encoding="utf-8")
        else:
            write_atomically(path.resolve(), text.encode(errors="backslashreplace"))
    except OSError as error:
        raise BadInput.at(path, None, f"cannot be written: {error.strerror}") from error
