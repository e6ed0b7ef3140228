"""How a turn ended."""

import enum
from dataclasses import dataclass

from ..harmony.faults import Fault
from ..harmony.tools import Call
from ..harmony.transcript import Kind, Passage, Text


class Outcome(str, enum.Enum):
    CLEAN = "clean"
    RECOVERED = "recovered"
    RESUMED = "resumed"
    TRUNCATED = "truncated"
    UNRECOVERABLE = "unrecoverable"
    DISCONNECTED = "disconnected"


class TurnError(Exception):
    """The turn has no reply. The message is for the client, and holds none of the model's text."""

    def __init__(self, fault: Fault, advice: str, *, retry_may_help: bool = False) -> None:
        super().__init__(f"{fault.meaning} {advice}")
        self.fault = fault
        self.retry_may_help = retry_may_help

    @classmethod
    def internal(cls) -> "TurnError":
        return cls(Fault.INTERNAL_ERROR, "Please report it, with the traceback in the server's log.")


@dataclass(frozen=True)
class Result:
    texts: list[Text]
    calls: list[Call]
    passages: list[Passage]  # the repaired turn, message by message
    truncated: bool
    stop_string: str | None
    tokens: int
    reasoning_tokens: int

    @property
    def reasoning(self) -> str:
        return "".join(text for kind, text in self.texts if kind is Kind.REASONING)

    @property
    def content(self) -> str:
        return "".join(text for kind, text in self.texts if kind is not Kind.REASONING)

    @property
    def finish_reason(self) -> str:
        return "length" if self.truncated else "tool_calls" if self.calls else "stop"
