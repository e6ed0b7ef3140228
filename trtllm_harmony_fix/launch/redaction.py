"""Removes access tokens, keys and passwords from what a user may post in public."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

REMOVED = "<removed>"
_WORD = r"(?:token|apikey|key|secret|password|passwd|pass|credentials?|auth|authorization)"
_SECRET_NAME = re.compile(rf"(?:^|[_.-]){_WORD}(?:$|[_.-](?!budget|ids?$))", re.IGNORECASE)
_ASSIGNMENT = re.compile(
    r"""(?P<name>[\w.-]+)(?P<sign>["']?[ \t]*[=:][ \t]*)"""
    r"""(?=(?P<value>"[^"\n]*"|'[^'\n]*'|(?:B(?:earer|asic) )?[^\s,&}]+))"""
)
_SECRET_VALUE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{16,}|(?:sk|nvapi)-[\w-]{12,}|gh[pousr]_\w{16,}|AKIA[0-9A-Z]{16})"
    r"|(?<=Bearer )[\w.~+/=-]{8,}|(?<=://)[^/\s@]+(?=@)"
)
_MIN_SECRET_LENGTH = 6  # shorter values would match ordinary text


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


class Redactor:
    """Finds secrets in three ways: by a value's name, by its form, and by having seen it before under a secret name."""

    def __init__(self, *environments: Mapping[str, str]) -> None:
        self._seen: set[str] = set()
        for environment in (os.environ, *environments):
            self.value(dict(environment))

    def text(self, text: str) -> str:
        for found in reversed(list(_ASSIGNMENT.finditer(text))):
            if _is_secret(found["name"]):
                self._remember(found["value"].strip("\"'"))
                rest = text[found.start("value") :]
                text = text[: found.start("value")] + REMOVED + rest.removeprefix(found["value"])
        return self.without_known_secrets(text)

    def without_known_secrets(self, text: str) -> str:
        for secret in sorted(self._seen, key=len, reverse=True):
            text = text.replace(secret, REMOVED)
        return _SECRET_VALUE.sub(REMOVED, text)

    def value(self, value: Any, name: str = "") -> Any:
        if _is_secret(name) and value is not None and not isinstance(value, bool):
            self._remember(value)
            return REMOVED
        if isinstance(value, Mapping):
            return {str(key): self.value(item, str(key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        return value if isinstance(value, int | float | None) else self.text(str(value))

    def ours(self, value: Any) -> Any:
        """Redacts data that this package wrote. Its keys and numbers are no secrets, but its text may quote one."""
        if isinstance(value, Mapping):
            return {str(key): self.ours(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.ours(item) for item in value]
        return value if isinstance(value, int | float | None) else self.without_known_secrets(str(value))

    def options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Redacts the options in two passes, because one value may quote a secret that only a later key names."""
        return dict(self.ours(self.value(options)))

    def command(self, words: Sequence[str]) -> list[str]:
        flags = [word if word.startswith("--") and "=" not in word else "" for word in ("", *words)]
        return [self._word(word, flag) for flag, word in zip(flags, words, strict=False)]

    def _word(self, word: str, flag_before: str) -> str:
        if not word.startswith("--"):
            return str(self.value(word, flag_before))
        flag, equals, value = word.partition("=")
        return f"{flag}={self.value(value, flag)}" if equals else word

    def _remember(self, secret: object) -> None:
        if isinstance(secret, str):  # the text may be a list of keys
            self._seen |= {part for part in (secret, *re.split(r"[,\s]+", secret)) if len(part) >= _MIN_SECRET_LENGTH}
