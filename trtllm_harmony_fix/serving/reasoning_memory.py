"""Remembers the reasoning before each call, and puts it back for clients that do not send it.

gpt-oss plans in its reasoning, and fails long tool loops without it. Nothing here is ever written to disk.
"""

import bisect
import collections
import itertools
import json
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..api.call_ids import CODE_LENGTH, SHORTEST_CODE, possible_codes
from ..harmony.events import Kind, Text
from ..harmony.history import Entry, Role, end_of_old_reasoning
from ..harmony.tools import Call
from ..turn.result import Event, joined

MAX_BYTES = 16 << 20  # the text of about thirty full contexts
_CALL_OVERHEAD, _MESSAGE_OVERHEAD = 700, 100  # bytes, beyond the text
# The most times longer that the model's arguments can be than the client's copy, and still count as the same.
_MOST_SPACING = 8
_ASSISTANT_ROLES = (Role.REASONING, Role.ASSISTANT)


class _RememberedCall(NamedTuple):
    code: str
    call: Call
    preceding: tuple[Entry, ...]  # the reasoning and preambles since the turn's previous call

    @property
    def size(self) -> int:
        texts = [self.call.name, self.call.arguments, *(entry.text for entry in self.preceding)]
        return _CALL_OVERHEAD + _MESSAGE_OVERHEAD * len(self.preceding) + sum(map(sys.getsizeof, texts))


@dataclass(frozen=True, eq=False, slots=True)
class _RememberedTurn:
    owner: str
    calls: tuple[_RememberedCall, ...]


class RestoredHistory(NamedTuple):
    """A history with its reasoning put back."""

    entries: Sequence[Entry]
    restored: Sequence[Sequence[int]] = ()  # for each call, the indexes of restored reasoning that the prompt shows

    def without_oldest(self, calls: int) -> "RestoredHistory":
        gone = {index for indexes in self.restored[:calls] for index in indexes}
        entries = [entry._replace(text="") if i in gone else entry for i, entry in enumerate(self.entries)]
        return RestoredHistory(entries, self.restored[calls:])

    def within(self, characters: int) -> "RestoredHistory":
        """This history with no more than about twice `characters` of restored reasoning.

        The oldest reasoning is dropped in large blocks, so that the prompt's start seldom changes and stays cached.
        """
        ends = list(itertools.accumulate(sum(len(self.entries[i].text) for i in call) for call in self.restored))
        excess = (ends[-1] // characters - 1) * characters if ends else 0
        return self.without_oldest(bisect.bisect_left(ends, excess) + 1) if excess > 0 else self


class ReasoningMemory:
    """The reasoning of past calls, by owner.

    When the memory is full, the owner who has the most loses their least recently used turn.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._sizes: dict[str, collections.OrderedDict[_RememberedTurn, int]] = {}  # by owner
        self._totals: collections.Counter[str] = collections.Counter()
        self._by_start_of_code: dict[str, list[tuple[_RememberedTurn, int]]] = {}
        self._lock = threading.Lock()  # `recall` may run on the service's prompt thread

    @property
    def size(self) -> int:
        return self._totals.total()

    def remember(self, owner: str, events: Sequence[Event], codes: Sequence[str]) -> None:
        """Stores a finished turn's calls and reasoning. `codes` are the random parts of its call ids, in order."""
        turn = _RememberedTurn(owner, tuple(_past_calls(events, codes)))
        if not 0 < (size := sum(past.size for past in turn.calls)) <= self._max_bytes:
            return
        with self._lock:
            self._sizes.setdefault(owner, collections.OrderedDict())[turn] = size
            self._totals[owner] += size
            for position, past in enumerate(turn.calls):
                self._by_start_of_code.setdefault(past.code[:SHORTEST_CODE], []).append((turn, position))
            while self.size > self._max_bytes:
                self._forget_oldest()

    def recall(self, owner: str, given: Sequence[Entry]) -> RestoredHistory:
        entries: list[Entry] = []
        restored: list[list[int]] = []
        shown: dict[_RememberedTurn, int] = {}  # for each turn, how many of its calls already have their reasoning
        for entry in given:
            if entry.role in _ASSISTANT_ROLES and not entry.text:
                continue
            if entry.role is not Role.CALL or not (found := self._find(owner, entry)):
                entries.append(entry)
                continue
            turn, position = found
            from_client = _pop_assistant_messages(entries)
            # A client may keep only some of a turn's calls.
            preceding = [
                message for past in turn.calls[shown.get(turn, 0) : position + 1] for message in past.preceding
            ]
            if _holds_reasoning(from_client, preceding):
                shown[turn] = len(turn.calls)  # on chat, a turn's reasoning all comes back before its first call
            elif preceding:
                shown[turn], from_client = position + 1, _with_reasoning(from_client, preceding)
                restored.append([i for i, message in enumerate(from_client, len(entries)) if _is_reasoning(message)])
            written = turn.calls[position].call
            entries += [
                *from_client,
                entry._replace(text=written.arguments) if _is_same_call(entry, written) else entry,
            ]
        last_answer = end_of_old_reasoning(entries) if restored else -1
        return RestoredHistory(entries, [indexes for indexes in restored if indexes and indexes[0] > last_answer])

    def _find(self, owner: str, entry: Entry) -> tuple[_RememberedTurn, int] | None:
        """The remembered turn that made this call, and the call's position in it.

        If the client cut the id short, the tool and the arguments must match too, and only one call may match.
        """
        for code in possible_codes(entry.call_id):
            with self._lock:
                found = [
                    (turn, position)
                    for turn, position in self._by_start_of_code.get(code[:SHORTEST_CODE], ())
                    if turn.owner == owner
                    and turn.calls[position].code.startswith(code)
                    and (len(code) == CODE_LENGTH or _is_same_call(entry, turn.calls[position].call))
                ]
                if len(found) == 1:
                    self._sizes[owner].move_to_end(found[0][0])
                    return found[0]
        return None

    def _forget_oldest(self) -> None:
        ((owner, _),) = self._totals.most_common(1)
        turn, size = self._sizes[owner].popitem(last=False)
        self._totals[owner] -= size
        for position, past in enumerate(turn.calls):
            self._by_start_of_code[start := past.code[:SHORTEST_CODE]].remove((turn, position))
            if not self._by_start_of_code[start]:
                del self._by_start_of_code[start]


def _past_calls(events: Sequence[Event], codes: Sequence[str]) -> Iterator[_RememberedCall]:
    unused, preceding = iter(codes), list[Entry]()
    for message in _messages(events):
        if isinstance(message, Entry):
            preceding.append(message)
        else:
            yield _RememberedCall(next(unused), message, tuple(preceding))
            preceding = []


def _messages(events: Sequence[Event]) -> Iterator[Entry | Call]:
    """The turn, message by message as the model wrote it."""
    start = 0
    separators = [i for i, event in enumerate(events) if isinstance(event, Text) and event.is_separator]
    for end in [*separators, len(events)]:
        for event in joined(events[start:end]):
            if isinstance(event, Call):
                yield event
            elif isinstance(event, Text) and event.text and event.kind is Kind.REASONING:
                yield Entry(Role.REASONING, event.text)
            elif isinstance(event, Text) and event.text and event.kind is not Kind.CALL:
                yield Entry(Role.ASSISTANT, event.text, phase=event.kind)
        start = end + 1


def _pop_assistant_messages(entries: list[Entry]) -> list[Entry]:
    """Removes the assistant's reasoning and text from the end of `entries`, and returns them."""
    start = len(entries)
    while start and entries[start - 1].role in _ASSISTANT_ROLES:
        start -= 1
    from_client, entries[start:] = entries[start:], []
    return from_client


def _is_reasoning(entry: Entry) -> bool:
    return entry.role is Role.REASONING


def _text(messages: Sequence[Entry]) -> str:
    return "\n".join(entry.text for entry in messages if entry.role is Role.ASSISTANT).strip()


def _holds_reasoning(from_client: Sequence[Entry], preceding: Sequence[Entry]) -> bool:
    """Whether the client sent this call's reasoning back. Some clients put it inside the text, between tags."""
    if any(entry.role is Role.REASONING and entry.text.strip() for entry in from_client):
        return True
    first = next((entry.text.strip() for entry in preceding if _is_reasoning(entry)), "")
    return bool(first) and _text(from_client) != _text(preceding) and first in _text(from_client)


def _with_reasoning(from_client: Sequence[Entry], preceding: list[Entry]) -> list[Entry]:
    """The client's messages before a call, with the remembered reasoning put back.

    They keep the model's own order, unless the client changed or removed the text. Then the reasoning comes first.
    """
    if _text(from_client) == _text(preceding):
        return preceding
    return [*filter(_is_reasoning, preceding), *(entry for entry in from_client if entry.role is Role.ASSISTANT)]


def _is_same_call(sent: Entry, written: Call) -> bool:
    """Whether the client sent back the call that the model wrote, apart from spacing and the order of keys.

    Clients parse arguments and write them out again, and the changed text would miss the engine's cache.
    """
    if sent.tool != written.name or len(written.arguments) > _MOST_SPACING * len(sent.text):
        return False
    try:
        return sent.text == written.arguments or _canonical(sent.text) == _canonical(written.arguments)
    except (ValueError, RecursionError):
        return False


def _canonical(arguments: str) -> str:
    """The arguments in a canonical form. It is text, because as Python values 1 and true would be equal."""
    return json.dumps(json.loads(arguments), sort_keys=True)
