"""What a turn gives its client: events as it goes, and then a TurnResult or a TurnError."""

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ..harmony.events import CallStart, Kind, Text
from ..harmony.faults import Fault
from ..harmony.tools import Call

# A Call is whole and confirmed. After a CallStart it is that same call, and its arguments go on from those sent.
Event = Text | CallStart | Call


class Outcome(str, enum.Enum):
    CLEAN = "clean"
    RECOVERED = "recovered"
    RESUMED = "resumed"
    TRUNCATED = "truncated"
    UNRECOVERABLE = "unrecoverable"
    DISCONNECTED = "disconnected"
    CANCELLED = "cancelled"  # another choice of the same request failed


class TurnError(Exception):
    """The turn has no reply. The message may name a tool that the model asked for, so it is never logged."""

    def __init__(self, fault: Fault, advice: str, *, retry_may_help: bool = False) -> None:
        super().__init__(f"{fault.meaning} {advice}")
        self.fault = fault
        self.retry_may_help = retry_may_help

    @classmethod
    def internal(cls) -> "TurnError":
        return cls(Fault.INTERNAL_ERROR, "Please report it, with the traceback in the server's log.")


@dataclass(frozen=True)
class TurnResult:
    events: Sequence[Event]  # the whole turn
    last_events: Sequence[Event]  # the end of those, which were held until it was certain to succeed
    truncated: bool
    stop_string: str | None
    tokens: int
    reasoning_tokens: int

    @property
    def calls(self) -> list[Call]:
        return [event for event in self.events if isinstance(event, Call)]

    @property
    def reasoning(self) -> str:
        return text_in(self.events, Kind.REASONING)

    @property
    def content(self) -> str:
        return text_in(self.events, Kind.PREAMBLE, Kind.ANSWER)

    @property
    def finish_reason(self) -> str:
        return "length" if self.truncated else "tool_calls" if self.calls else "stop"


def joined(events: Sequence[Event]) -> list[Event]:
    """One event for each run of text of one kind. A separator that starts a run stays apart."""
    runs: list[Event] = []
    for kind, run in itertools.groupby(events, lambda event: isinstance(event, Text) and event.kind):
        first, *rest = run
        if not kind or not rest:
            runs += [first, *rest]
        elif isinstance(first, Text) and first.is_separator:
            runs += [first, Text(kind, text_in(rest, kind))]
        else:
            runs.append(Text(kind, text_in([first, *rest], kind)))
    return runs


def text_in(events: Sequence[object], *kinds: Kind) -> str:
    return "".join(event.text for event in events if isinstance(event, Text) and event.kind in kinds)
