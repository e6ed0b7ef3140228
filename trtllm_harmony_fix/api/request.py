"""A request, whatever its dialect, and what a dialect gives the service."""

import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ..harmony.prompt import Conversation
from ..turn.options import TurnOptions
from ..turn.result import Event, TurnResult
from .call_ids import CallIds
from .errors import Failure


@dataclass(frozen=True)
class Request:
    model: str
    conversation: Conversation
    options: TurnOptions
    default_effort: str
    format_field: str  # where the request has the answer's schema or grammar, for errors
    grammar: Mapping[str, Any] | None = None  # a `response_format` that only the engine can enforce
    choices: int = 1
    sampling: Mapping[str, Any] = field(default_factory=dict)  # by the engine's names
    # Fields that we do not read. They are either the engine's own or unknown.
    other_fields: Mapping[str, Any] = field(default_factory=dict)
    hosted_tools: Collection[str] = ()  # tool types that only another company's servers can run
    logprobs_field: str | None = None  # the field that asks for logprobs, if any does
    mentions_tools: bool = False
    speculation: bool = True


class Usage(Protocol):
    @property
    def prompt_tokens(self) -> int: ...

    @property
    def cached_tokens(self) -> int: ...

    @property
    def completion_tokens(self) -> int:
        """The number of tokens generated so far."""

    @property
    def values_in_force(self) -> Mapping[str, Any]:
        """The values that the engine really uses for the sampling fields that it ignores in a request."""

    def timings(self, completion_tokens: int) -> dict[str, float]: ...


class Writer(Protocol):
    """Writes one reply. `body` returns it whole, as JSON. The other methods return zero or more SSE frames."""

    id: str
    call_ids: CallIds

    def opening(self) -> str: ...
    def write(self, choice: int, events: Sequence[Event]) -> str: ...
    def keep_alive(self) -> str: ...
    def closing(self, results: Sequence[TurnResult]) -> str: ...
    def failure(self, error: Failure) -> str: ...
    def body(self, results: Sequence[TurnResult]) -> str: ...


class Parsed(NamedTuple):
    request: Request
    writer: Callable[[Usage], Writer]


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"
