"""What the parser makes of tokens."""

import enum
from dataclasses import dataclass

from .faults import Fault
from .tools import Call


class Kind(enum.Enum):
    REASONING = enum.auto()
    PREAMBLE = enum.auto()
    ANSWER = enum.auto()
    CALL = enum.auto()


@dataclass(slots=True)  # not frozen, which would treble the cost of making one
class Text:
    kind: Kind
    text: str
    is_separator: bool = False  # the newline between two messages that share a field of the reply


@dataclass(frozen=True)
class CallStart:
    """A call has grown long. The start of its arguments follows as Text."""

    name: str


@dataclass(frozen=True)
class Segment:
    """One message, or its good beginning. `tokens` is how many the model spent on it."""

    kind: Kind
    text: str
    tokens: int = 0
    tool: str = ""
    is_streamed: bool = False  # a call of which the client has the start
    held_pieces: tuple[str, ...] = ()  # its tokens, if it opened the turn on commentary and has not been sent
    stopped_turn: bool = False  # a remark after which the model made no call and gave no answer


@dataclass(frozen=True)
class Progress:
    """What a turn has kept. One parser ends with it, and the next starts from it."""

    segments: tuple[Segment, ...] = ()
    opened: Segment | None = None  # the message that is under way
    reasoning_tokens: int = 0

    @property
    def messages(self) -> tuple[Segment, ...]:
        return (*self.segments, self.opened) if self.opened else self.segments

    @property
    def tokens(self) -> int:
        return sum(segment.tokens for segment in self.messages)

    @property
    def reasoning(self) -> str:
        return "\n".join(segment.text for segment in self.messages if segment.kind is Kind.REASONING)

    @property
    def calls(self) -> list[Call]:
        return [Call(segment.tool, segment.text) for segment in self.segments if segment.kind is Kind.CALL]

    def has(self, *kinds: Kind) -> bool:
        return any(segment.kind in kinds for segment in self.segments)


@dataclass(frozen=True)
class Noted:
    """A fault that was read past."""

    fault: Fault
    position: int


@dataclass(frozen=True)
class Doubt:
    """Why a reading may not be what the model meant. Two writings have the same doubt if these are equal."""

    cause: Fault
    sign: str = ""  # the token or the text that raised it
    kind: Kind | None = None  # of the message to write again; None if the model must choose what comes next


@dataclass(frozen=True)
class Halt:
    """A fault that cannot be read past."""

    fault: Fault
    position: int
    progress: Progress
    tool: str = ""  # the offered tool that the damaged message names
    had_begun: bool = True  # the model had plainly begun a call or, in a loop, any message
    bad_call: Segment | None = None  # a call that is sound but for its JSON, as written
    detail: str = ""  # from a schema check, or the name of a tool that is not offered; it may quote the model
    may_have_sent_damage: bool = False  # in the part of a call that the client has
    doubt: Doubt | None = None


@dataclass(frozen=True)
class Doubted:
    """The events after this one give a reading that is in doubt. A caller that can ask the model halts here."""

    halt: Halt


ParserEvent = Text | CallStart | Segment | Noted | Doubted | Halt
