"""What the service needs from TensorRT-LLM, or from captures."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from starlette.types import Scope

from ..api.request import Request
from ..harmony.tokens import Vocabulary
from ..turn.engine import Engine
from ..turn.options import TurnOptions

KV_CACHE = "KV cache"  # a PromptLimit's `setting` when the cache's size sets the limit


class PromptLimit(NamedTuple):
    tokens: int  # the limit as the client is told it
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
    ignored: Collection[str]  # names of the request's preferences that have no effect
    values_in_force: Mapping[str, Any]  # the value used for each preference that the engine does not read
    given_prompt: list[int]  # empty unless the request brings its own tokens, as in disaggregated serving

    @property
    def cached_tokens(self) -> int:
        """The fewest prompt tokens that any of the job's engine requests found in the KV cache.

        The minimum is used because a resume may read the prompt again.
        """

    @property
    def drafts(self) -> Drafts | None:
        """The draft tokens proposed and accepted so far.

        None if the job does not speculate, or if the engine's steps differ in how many tokens they draft.
        """

    def engines(self, prompt: list[int]) -> Sequence[Engine]:
        """One Engine for each of the request's choices."""

    async def prefill_only(self, prompt: list[int]) -> dict[str, Any] | None:
        """Runs a disaggregated `context_only` request and returns its reply. None for any other request."""

    def prefix_reader(self) -> ReadPrefix | None:
        """A function that reads a prompt into the KV cache that this request uses. None if there is no engine."""

    async def report(self) -> None:
        """Feeds the backend's own metrics. It is called after the turns have ended, and before the reply ends."""


class Backend(Protocol):
    model: str

    @property
    def vocabulary(self) -> Vocabulary | None:
        """None if the backend needs no prompt, as when it replays captures."""

    @property
    def known_fields(self) -> Collection[str]:
        """The request fields that the backend accepts, beyond those that the API's parser reads."""

    def prompt_limit(self, request: Request) -> PromptLimit | None: ...

    def job(self, request: Request, scope: Scope) -> Job:
        """Prepares the request for the engine, possibly on another thread.

        Raises BadRequest if the engine would refuse the request.
        """
