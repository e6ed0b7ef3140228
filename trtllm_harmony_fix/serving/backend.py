"""What the service needs from TensorRT-LLM, or from captures."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from starlette.types import Scope

from ..api.request import Request
from ..harmony.tokens import Vocabulary
from ..turn.engine import Engine
from ..turn.options import TurnOptions

KV_CACHE = "KV cache"  # as the `setting` of a limit


class PromptLimit(NamedTuple):
    tokens: int  # as it is told to the client
    setting: str
    longest: int  # the longest prompt that fits


# Has the engine read these tokens, and gives how many of them it already had in its cache.
ReadPrefix = Callable[[list[int]], Awaitable[int]]


class Drafts(NamedTuple):
    proposed: int
    accepted: int


class Job(Protocol):
    """One request, ready for the engine."""

    options: TurnOptions
    vocabulary: Vocabulary
    ignored: Collection[str]  # the request's preferences that have no effect
    values_in_force: Mapping[str, Any]  # of every preference that the engine does not read
    given_prompt: list[int]  # if the request brings its own tokens, as a disaggregated front end's does

    @property
    def cached_tokens(self) -> int:
        """The fewest that any of its engine requests found in the cache, since a resume may read the prompt again."""

    @property
    def drafts(self) -> Drafts | None:
        """So far. None if it does not speculate, or if its steps differ in how many they draft."""

    def engines(self, prompt: list[int]) -> Sequence[Engine]:
        """One for each choice."""

    async def prefill_only(self, prompt: list[int]) -> dict[str, Any] | None:
        """The reply to a disaggregated front end that wants the prompt read and nothing more. None for any other."""

    def prefix_reader(self) -> ReadPrefix | None:
        """For the cache that this request uses. None if there is no engine."""

    async def report(self) -> None:
        """Called once the turns have ended, before the reply does."""


class Backend(Protocol):
    model: str

    @property
    def vocabulary(self) -> Vocabulary | None:
        """None if it needs no prompt."""

    @property
    def known_fields(self) -> Collection[str]:
        """Those of a request that it takes, beyond the dialect's."""

    def prompt_limit(self, request: Request) -> PromptLimit | None: ...

    def job(self, request: Request, scope: Scope) -> Job:
        """Raises BadRequest for what the engine would refuse. It may run on another thread."""
