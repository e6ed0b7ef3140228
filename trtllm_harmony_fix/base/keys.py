"""Reads the API keys from the flag and from the key file. No error message quotes a key."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .files import BadInput, read_text

logger = logging.getLogger(__name__)
REREAD_SECONDS = 1.0
_COMMENT = re.compile(r"(^|\s)#.*")
_NAME = re.compile(r"[\w.@+-]{1,64}")
# Matches a variable that a shell, Compose, systemd, Windows or a template has left unexpanded.
_VARIABLE = re.compile(r"""\$\{.*\}|\$\(.*\)|\{\{.*\}\}|\$[A-Z_]{3,}\d*$|^["']?(\$[{(].*|\$\w+|%\w+%|`.*`)["']?$""")
_NOT_EXPANDED = "holds the name of a variable where its value should be. Anyone could guess that key."


@dataclass(frozen=True)
class Key:
    name: str
    secret: str = field(repr=False)
    digest: bytes = field(repr=False)


def digest_of(secret: str) -> bytes:
    """Keys are compared by digest. All digests have one length, so timing does not reveal a key's length."""
    return hashlib.sha256(secret.encode()).digest()


def problem_with(secret: str) -> str | None:
    """Why this text cannot be a key, or None. The words complete a sentence that starts with a setting or a line."""
    if _VARIABLE.search(secret):
        return _NOT_EXPANDED
    return None if re.fullmatch(r"[!-~]+", secret) else "must hold keys of ASCII letters, digits and punctuation."


def read_keys(given: Sequence[str], file: str | None, old_names: Collection[str] = ()) -> list[Key]:
    """The keys given by the flag, followed by those in the key file. Raises BadInput."""
    names = dict.fromkeys(given, "") | (_names_by_secret(Path(file).absolute(), old_names) if file else {})
    return [Key(name or f"key-{at}", secret, digest_of(secret)) for at, (secret, name) in enumerate(names.items(), 1)]


def _names_by_secret(path: Path, old_names: Collection[str]) -> dict[str, str]:
    if os.path.exists(path) and not os.path.isfile(path):
        raise BadInput.at(path, None, "it must be a plain file, since it is read again while the server runs")
    names: dict[str, str] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if words := _COMMENT.sub("", line.lstrip("\ufeff")).split():
            name, secret = " ".join(words[:-1]), words[-1]
            if problem := _problem_with_line(name, secret, old_names):
                raise BadInput.at(path, number, f"this line {problem}")
            if names.setdefault(secret, name) != name:
                raise BadInput.at(path, number, "an earlier line has the same key. Give each person their own.")
    if not names:
        raise BadInput.at(path, None, "it holds no key")
    return names


def _problem_with_line(name: str, secret: str, old_names: Collection[str]) -> str | None:
    if problem := problem_with(secret):
        return problem
    if (name and not _NAME.fullmatch(name)) or re.search(r"""[,;"']""", secret):
        return "must be KEY or NAME KEY, with no quotes, commas or semicolons. A name is one word, such as ann.lee."
    if secret in old_names:
        return "has a name where its key should be. To take a key away, delete its whole line."
    return None


class KeyRing:
    """The keys in force. If the file stops being readable, the last good ones stay."""

    def __init__(self, given: Sequence[str], file: str | None = None) -> None:
        """Raises BadInput if the key file cannot be used."""
        self._given, self._file = given, file and os.path.abspath(file)
        self._keys, self._read_at = read_keys(given, self._file), time.monotonic()
        self.problem: str | None = None

    def current(self) -> Sequence[Key]:
        if self._file and time.monotonic() - self._read_at >= REREAD_SECONDS:
            self._read_at = time.monotonic()
            self._read_again()
        return self._keys

    def _read_again(self) -> None:
        names = {key.name for key in self._keys} - {key.secret for key in self._keys}
        try:
            keys = read_keys(self._given, self._file, names)
        except BadInput as error:
            if error.message != self.problem:
                logger.error("The key file cannot be used, so the last good keys stay in force. %s", error.message)
            self.problem = error.message
            return
        if keys != self._keys or self.problem:
            logger.info("The key file was read again. Keys in force: %d.", len(keys))
        self._keys, self.problem = keys, None
