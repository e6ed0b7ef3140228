"""The messages of a conversation: which text is a final answer, and which call a result belongs to."""

import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from .events import Kind


class Role(enum.Enum):
    DEVELOPER = "developer"
    USER = "user"
    REASONING = "reasoning"
    ASSISTANT = "assistant"
    CALL = "call"
    RESULT = "result"
    NEW_TOOL = "new tool"  # where the client first offered `tool`, as after a search for tools


class Entry(NamedTuple):
    """One message of a conversation, whichever API it came through."""

    role: Role
    text: str
    call_id: str = ""
    tool: str = ""
    phase: Kind | None = None  # whether the assistant's text was a preamble or an answer, if the client says
    unknown_type: str = ""  # the role or type that the client gave the message, if we do not know it


def final_answers(entries: Sequence[Entry]) -> set[int]:
    """The indexes of the assistant's final answers.

    Unless the client gives a phase, the assistant's text is an answer if the turn ends with it.
    """
    return {
        index
        for index, next_role in _what_follows_text(entries)
        if (entries[index].phase or _usual_phase(next_role)) is Kind.ANSWER
    }


def end_of_old_reasoning(entries: Sequence[Entry]) -> int:
    """The index of the last answer with no call straight after it, or -1.

    The prompt leaves out the reasoning before this index. An answer with a call after it does not count, because the
    model was still following its plan.
    """
    answers = final_answers(entries)
    ends = (index for index, next_role in _what_follows_text(entries) if next_role is not Role.CALL)
    return max(answers.intersection(ends), default=-1)


def _usual_phase(next_role: Role) -> Kind:
    return Kind.ANSWER if next_role in (Role.USER, Role.DEVELOPER) else Kind.PREAMBLE


def _what_follows_text(entries: Sequence[Entry]) -> Iterator[tuple[int, Role]]:
    roles = [(i, entry.role) for i, entry in enumerate(entries) if entry.role not in (Role.REASONING, Role.NEW_TOOL)]
    for (index, role), (_, next_role) in itertools.pairwise([*roles, (len(entries), Role.USER)]):
        if role is Role.ASSISTANT:
            yield index, next_role


def call_of_each_result(entries: Sequence[Entry]) -> dict[int, int]:
    """Map the index of each tool result to the index of its call.

    A result is matched by its call id. With no id it is matched by its tool's name, and with neither, by its position.
    """
    calls = {index for index, entry in enumerate(entries) if entry.role is Role.CALL}
    results = [(index, entry) for index, entry in enumerate(entries) if entry.role is Role.RESULT]
    with_id = {index for index, result in results if result.call_id}
    with_tool = {index for index, result in results if result.tool} - with_id
    with_neither = {index for index, _ in results} - with_id - with_tool
    call_of = dict(_pairs(entries, calls | with_id, lambda entry: entry.call_id))
    call_of.update(_pairs(entries, calls.difference(call_of.values()) | with_tool, lambda entry: entry.tool))
    call_of.update(_pairs(entries, calls.difference(call_of.values()) | with_neither, lambda entry: ""))
    return call_of


def _pairs(entries: Sequence[Entry], among: Iterable[int], key: Callable[[Entry], str]) -> Iterator[tuple[int, int]]:
    """Pair each result with the nearest earlier call that has its key. Calls that share a key pair in order."""
    by_key: dict[str, list[int]] = {}
    for index in sorted(among):
        by_key.setdefault(key(entries[index]), []).append(index)
    for indexes in by_key.values():
        calls: list[int] = []
        for role, run in itertools.groupby(indexes, lambda index: entries[index].role):
            if role is Role.CALL:
                calls = list(run)
            elif calls:
                results = list(run)
                answered = itertools.chain(calls[-len(results) :], itertools.repeat(calls[-1]))
                yield from zip(results, answered, strict=False)
