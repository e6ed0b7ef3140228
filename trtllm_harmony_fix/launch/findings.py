"""What a check found, and what to do about it."""

import logging
from collections.abc import Iterable
from typing import Literal, NamedTuple

logger = logging.getLogger(__name__)
_LOG_LEVELS = {"ok": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


class Finding(NamedTuple):
    check: str  # the name of the check, such as `port`
    level: Literal["ok", "warning", "error"]  # only what is certain to fail is an error
    message: str
    advice: str = ""

    def __str__(self) -> str:
        return f"{self.level:<7} {self.check}: {self.message} {self.advice}".rstrip()


def log_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        logger.log(_LOG_LEVELS[finding.level], "%s: %s %s", finding.check, finding.message, finding.advice)


class CannotStart(Exception):
    def __init__(self, check: str, message: str, advice: str) -> None:
        super().__init__(f"{message} {advice}")
        self.finding = Finding(check, "error", message, advice)
