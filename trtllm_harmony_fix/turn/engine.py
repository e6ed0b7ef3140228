"""The little that a turn needs from an engine."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol


class Step(NamedTuple):
    """New tokens, the stop token included. The last step says why the engine stopped."""

    tokens: Sequence[int]
    finish: Literal["stop", "length"] | None = None


@dataclass(frozen=True)
class Submission:
    """One engine request: the original prompt, followed by `prefix`."""

    prefix: Sequence[int] = ()
    max_tokens: int | None = None
    answer: Literal["ahead", "next", "begun"] = "ahead"  # where the prefix leaves off, for a grammar's sake
    after_damage: bool = False


class Attempt(Protocol):
    def __aiter__(self) -> AsyncIterator[Step]: ...

    def abort(self) -> None:
        """Stop the request if it is still running. Never waits."""


class Engine(Protocol):
    @property
    def can_resubmit(self) -> bool: ...

    def limit_exceeded_by(self, prefix_length: int) -> str | None:
        """The setting that forbids a prompt so much longer, if one does."""

    def submit(self, submission: Submission) -> Attempt: ...
