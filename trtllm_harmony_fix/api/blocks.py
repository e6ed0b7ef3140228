"""Lays a turn's events out as blocks, one open at a time: the items of Responses, and the content of Messages."""

import abc
import itertools
from collections.abc import Sequence

from ..harmony.events import CallStart, Joint, Kind
from ..harmony.tools import Call
from ..turn.result import Event


class BlockWriter(abc.ABC):
    """A reply that is not streamed is built by the same steps, and their frames are thrown away."""

    def __init__(self) -> None:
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
        for kind, run in itertools.groupby(events, lambda event: event[0] if isinstance(event, tuple) else None):
            if kind is None:
                frames += "".join(self._call(event) for event in run if not isinstance(event, tuple))
                continue
            pieces = [event[1] for event in run if isinstance(event, tuple)]
            if kind is not self._kind and isinstance(pieces[0], Joint):
                del pieces[0]  # a new block needs no newline to set it apart
            if text := "".join(pieces):
                frames += ("" if kind is self._kind else self._begin(kind)) + self._add(text)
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
        return self._delta(text)

    def _end(self, *, is_whole: bool = True) -> str:
        frames = self._close("".join(self._pieces), is_whole=is_whole) if self._kind else ""
        self._kind, self._pieces = None, []
        return frames
