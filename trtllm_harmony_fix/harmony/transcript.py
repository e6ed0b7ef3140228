"""What a turn has said so far: text for the client, and whole messages for a resume."""

import enum
from dataclasses import dataclass

from .tools import Call


class Kind(enum.Enum):
    REASONING = enum.auto()
    PREAMBLE = enum.auto()
    ANSWER = enum.auto()
    CALL = enum.auto()


Text = tuple[Kind, str]  # a plain tuple, since making a named one would double the cost of a token


class Joint(str):
    """The newline between two messages that share a field of the reply."""


@dataclass
class Passage:
    """One message that was read whole. `tokens` is how many the model spent on it."""

    kind: Kind
    text: str
    tokens: int = 0
    tool: str = ""


class Transcript:
    def __init__(self) -> None:
        self.passages: list[Passage] = []
        self.unsent: list[Text] = []
        self.answered = self.called = False
        self.calls_before_resume: list[Call] = []
        self._has_reasoning = False
        self._last_content: Kind | None = None

    @property
    def calls(self) -> list[Call]:
        return [Call(passage.tool, passage.text) for passage in self.passages if passage.kind is Kind.CALL]

    def begin(self, kind: Kind, text: str) -> None:
        """Send the start of a message, on a new line if one of its sort came before."""
        earlier: Kind | None
        if kind is Kind.REASONING:
            earlier = kind if self._has_reasoning else None
            self._has_reasoning = True
        else:
            earlier, self._last_content = self._last_content, kind
        if earlier:
            self.unsent.append((earlier, Joint("\n")))
        self.unsent.append((kind, text))

    def take_unsent(self) -> list[Text]:
        texts, self.unsent = self.unsent, []
        return texts

    def keep(self, passage: Passage) -> None:
        if passage.kind is Kind.CALL and Call(passage.tool, passage.text) in self.calls_before_resume:
            return  # a resumed model may say its call again, and the client must not run it twice
        self.passages.append(passage)
        self.answered |= passage.kind is Kind.ANSWER
        self.called |= passage.kind is Kind.CALL

    def retract(self, kind: Kind, *, keeping: int = 0) -> int:
        """Drop the answers or calls after the first `keeping`, which no client has seen. Returns their tokens."""
        dropped = [passage for passage in self.passages if passage.kind is kind][keeping:]
        identities = set(map(id, dropped))
        self.passages = [passage for passage in self.passages if id(passage) not in identities]
        if kind is Kind.CALL:
            self.called = keeping > 0
        elif not keeping:
            self.answered, self._last_content = False, None
        return sum(passage.tokens for passage in dropped)
