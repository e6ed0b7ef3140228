"""What a check found, and what to do about it."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str  # which one found it, such as `port`
    level: Literal["ok", "warning", "error"]  # only what is certain to fail is an error
    message: str
    advice: str = ""

    def __str__(self) -> str:
        return f"{self.level:<7} {self.check}: {self.message} {self.advice}".rstrip()


class CannotStart(Exception):
    def __init__(self, check: str, message: str, advice: str) -> None:
        super().__init__(f"{message} {advice}")
        self.finding = Finding(check, "error", message, advice)
