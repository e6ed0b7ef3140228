"""What a turn gives its client: events as it goes, and then a TurnResult or a TurnError."""

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ..harmony.events import CallStart, Kind, Text
from ..harmony.faults import Fault
from ..harmony.tools import Call

# A Call event is a complete, checked call. After a CallStart it is that same call, and its arguments begin with the
# text that was already streamed.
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
    """The turn failed. The message is never logged, because it may quote a tool name that the model wrote."""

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
    last_events: Sequence[Event]  # the last of `events`, held back until the turn was sure to succeed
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
    """Merge each run of Text events of one kind into one event. A separator that starts a run stays apart."""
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
