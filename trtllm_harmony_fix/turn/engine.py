"""The interface that a turn needs from an engine."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol


class Step(NamedTuple):
    """New tokens, the stop token included. The last step says why the engine stopped."""

    tokens: Sequence[int]
    finish: Literal["stop", "length"] | None = None


@dataclass(frozen=True)
class Submission:
    """One engine request: the original prompt, followed by `prefix`."""

    prefix: Sequence[int] = ()
    max_tokens: int | None = None
    # Where the answer stands at the end of the prefix, which decides where a grammar starts to apply.
    answer: Literal["ahead", "next", "begun"] = "ahead"
    after_damage: bool = False
    # If set, the prefix ends in a call's header, and the arguments must fit this schema.
    arguments_schema: Mapping[str, Any] | None = None


class Refusal(Exception):
    """The request is at fault, so trying it again cannot help."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


@dataclass
class PromptTooLong(Exception):
    tokens: int
    limit: int
    setting: str  # the name of the server setting that sets the limit
    is_estimate: bool = False  # `tokens` is a lower bound
    advice: str = ""


class Attempt(Protocol):
    def __aiter__(self) -> AsyncIterator[Step]: ...

    def abort(self) -> None:
        """Stop the request if it is still running. Never waits."""


class Engine(Protocol):
    @property
    def can_resubmit(self) -> bool: ...

    @property
    def speculates(self) -> bool: ...

    def fits(self, prefix_length: int) -> bool: ...

    def submit(self, submission: Submission) -> Attempt:
        """Start an engine request. Submitting it, or reading the attempt, may raise Refusal or PromptTooLong."""
