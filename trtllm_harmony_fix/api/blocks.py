"""Groups a turn's events into blocks: the output items of Responses, and the content blocks of Messages."""

import abc
from collections.abc import Sequence

from ..harmony.events import CallStart, Kind, Text
from ..harmony.tools import Call
from ..turn.result import Event, joined
from .reasoning import ReasoningDisplay


class BlockWriter(abc.ABC):
    """The base of the Responses and Messages writers. It keeps one block open at a time.

    A reply that is not streamed is built by the same steps, and the SSE frames that they return are thrown away.
    """

    def __init__(self, reasoning: ReasoningDisplay) -> None:
        self._reasoning = reasoning
        self._kind: Kind | None = None
        self._pieces: list[str] = []

    @abc.abstractmethod
    def _open(self, kind: Kind, tool: str) -> str: ...

    @abc.abstractmethod
    def _delta(self, text: str) -> str: ...

    @abc.abstractmethod
    def _close(self, text: str, *, is_whole: bool) -> str: ...

    def write(self, choice: int, events: Sequence[Event]) -> str:
        frames = ""
        for event in joined(events):
            if not isinstance(event, Text):
                frames += self._call(event)
            elif event.kind is Kind.REASONING and self._reasoning is ReasoningDisplay.LEFT_OUT:
                continue
            elif event.kind is self._kind:
                frames += self._add(event.text)
            elif event.text and not event.is_separator:  # a new block needs no newline to set it apart
                frames += self._begin(event.kind) + self._add(event.text)
        return frames

    def _call(self, event: CallStart | Call) -> str:
        if isinstance(event, CallStart):
            return self._begin(Kind.CALL, event.name)
        frames = "" if self._kind is Kind.CALL else self._begin(Kind.CALL, event.name)
        return frames + self._add(event.arguments[sum(map(len, self._pieces)) :]) + self._end()

    def _begin(self, kind: Kind, tool: str = "") -> str:
        frames, self._kind = self._end(), kind
        return frames + self._open(kind, tool)

    def _add(self, text: str) -> str:
        self._pieces.append(text)
        return "" if self._is_packing else self._delta(text)

    @property
    def _is_packing(self) -> bool:
        """Whether the open block is reasoning that the client gets only as an opaque value, with no text streamed."""
        return self._kind is Kind.REASONING and self._reasoning is ReasoningDisplay.PACKED

    def _end(self, *, is_whole: bool = True) -> str:
        frames = self._close("".join(self._pieces), is_whole=is_whole) if self._kind else ""
        self._kind, self._pieces = None, []
        return frames
