"""Reads and writes files. Whatever cannot be read is named by file, line and cause."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

READABLE_BY_ALL = 0o644  # for files that root writes in a container, and that the user reads outside it
_JSON_VALUE_START = re.compile(r"[^ \t\n\ufeff]")  # files joined with `cat` each bring their byte-order mark


class BadInput(click.ClickException):
    exit_code = 2

    @classmethod
    def at(cls, path: Path, line: int | None, cause: str) -> "BadInput":
        return cls(f"{path}, line {line}: {cause}" if line else f"{path}: {cause}")


def data_folder(name: str) -> Path:
    """The folder `patches/` or `recipes/`. It is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / name if (package / name).is_dir() else package.parent / name


def read_text(path: Path) -> str:
    """The file's text, with no byte-order mark and with plain newlines. `-` is standard input."""
    try:
        with click.open_file(str(path), encoding="utf-8-sig") as file:
            text: str = file.read()
    except OSError as error:
        raise BadInput.at(path, None, error.strerror or str(error)) from error
    except UnicodeDecodeError as error:
        raise BadInput.at(path, line_of(error), "not UTF-8 text. Save the file as UTF-8.") from error
    if not text.replace("\ufeff", "").strip():
        raise BadInput.at(path, 1, "the file is empty")
    return text


def line_of(error: UnicodeDecodeError) -> int:
    return error.object.count(b"\n", 0, error.start) + 1


def json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each JSON value in the text, with the line that it starts on. They may span lines or stand one to a line."""
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while found := _JSON_VALUE_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that was cut short fails only where the next one begins.
            spans_lines = text[start] == "[" or text[start:].partition("\n")[0].strip() == "{"
            raise BadInput.at(path, error.lineno if spans_lines else line, f"not valid JSON: {error.msg}") from error
        except (RecursionError, ValueError) as error:
            raise BadInput.at(path, line, "the JSON is nested too deeply, or holds too long a number") from error
        yield line, value


def read_json(path: Path) -> tuple[int, Any]:
    first, *more = json_values(path, read_text(path))
    if more:
        raise BadInput.at(path, more[0][0], "there is more after the first JSON value")
    return first


def write_file(path: Path, text: str, mode: int = 0o600) -> None:
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_text(text, encoding="utf-8")
        else:
            write_atomically(path.resolve(), text.encode(errors="backslashreplace"), mode)
    except OSError as error:
        raise BadInput.at(path, None, f"cannot be written: {error.strerror}") from error


def write_atomically(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Writes the file whole or not at all."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".part")
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            _give_to_owner_of(path.parent, descriptor)
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _give_to_owner_of(folder: Path, descriptor: int) -> None:
    """When run as root, gives the file to the owner of its folder.

    In a container we are root, and the user who mounted the folder could not read a private file of root's.
    """
    if os.geteuid() == 0:
        owner = folder.stat()
        with contextlib.suppress(OSError):  # some file systems do not allow a change of owner
            os.fchown(descriptor, owner.st_uid, owner.st_gid)
