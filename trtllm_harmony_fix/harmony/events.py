"""The events that the parser produces from tokens."""

import enum
from dataclasses import dataclass

from .faults import Fault
from .tools import Call


class Kind(enum.Enum):
    REASONING = enum.auto()
    PREAMBLE = enum.auto()
    ANSWER = enum.auto()
    CALL = enum.auto()


@dataclass(slots=True)  # not frozen, because a frozen dataclass takes three times as long to create
class Text:
    kind: Kind
    text: str
    is_separator: bool = False  # the newline between two messages that share a field of the reply


@dataclass(frozen=True)
class CallStart:
    """A call has grown long enough to be streamed. The start of its arguments follows as Text events."""

    name: str


@dataclass(frozen=True)
class Segment:
    """One message, or the part of it before any damage. `tokens` is how many tokens the model spent on it."""

    kind: Kind
    text: str
    tokens: int = 0
    tool: str = ""
    is_streamed: bool = False  # True for a call whose start the client already has
    held_pieces: tuple[str, ...] = ()  # the text, token by token, of opening commentary that is not yet sent
    stopped_turn: bool = False  # True for commentary after which the model stopped, with no call or answer


@dataclass(frozen=True)
class Progress:
    """The messages that a turn has kept so far. After a resume, the new parser starts from the last one's Progress."""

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
    """A fault that the parser recovered from, and the token position at which it was seen."""

    fault: Fault
    position: int


@dataclass(frozen=True)
class Doubt:
    """Why a parsed message may not be what the model meant.

    If the model writes the message again and an equal Doubt arises, the message is taken as meant.
    """

    cause: Fault
    sign: str = ""  # the token or the text that raised the doubt
    kind: Kind | None = None  # the kind of message to write again; None lets the model choose what comes next


@dataclass(frozen=True)
class Halt:
    """A fault that stops the parser, with what is needed to resume the turn from before it."""

    fault: Fault
    position: int
    progress: Progress
    tool: str = ""  # the offered tool that the damaged message names
    had_begun: bool = True  # the model had plainly begun a call or, in a loop, any message
    bad_call: Segment | None = None  # the call as written, if its only fault is invalid JSON
    detail: str = ""  # a schema violation, or the name of a tool that is not offered; it may quote the model
    may_have_sent_damage: bool = False  # the damage may be in the part of a streamed call that the client already has
    doubt: Doubt | None = None


@dataclass(frozen=True)
class Doubted:
    """Warns that the events after this one may not be what the model meant.

    A caller that can ask the model again stops here, with `halt`. Any other caller reads on.
    """

    halt: Halt


ParserEvent = Text | CallStart | Segment | Noted | Doubted | Halt
