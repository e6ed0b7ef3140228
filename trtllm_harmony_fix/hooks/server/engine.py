"""TensorRT-LLM's `generate_async`, as the Engine that a turn needs."""

import asyncio
import copy
import logging
import types
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

from ...api.reply import PromptUsage
from ...turn.engine import Attempt, Engine, Step, Submission
from ...turn.rules import Rules
from . import grammar
from .steps import News, take_news

logger = logging.getLogger(__name__)


def engine_of(server: Any) -> Any:
    return getattr(server, "generator", None) or getattr(server, "llm", None)


@dataclass
class EngineCall:
    """The call that upstream's handler was about to make: its prompt, sampling parameters and all the rest."""

    llm: Any
    generate: Callable[..., Any]
    arguments: dict[str, Any]
    takes_cache_salt: bool
    on_first_token: Callable[[], None] = lambda: None
    finished: list[Any] = field(default_factory=list)  # upstream's results, for its metrics

    def __post_init__(self) -> None:
        inputs = self.arguments["inputs"]
        self.prompt: list[int] = list(inputs["prompt_token_ids"] if isinstance(inputs, dict) else inputs)
        self.params: Any = self.arguments["sampling_params"]
        self.usage = PromptUsage(len(self.prompt))
        self.is_disaggregated = self.arguments.get("disaggregated_params") is not None

    def engines(self, rules: Rules, *, cache_may_be_spoilt: bool) -> list[Engine]:
        """One for each choice."""
        count = self.params.n or 1
        ranks_choices = self.params.use_beam_search or (self.params.best_of or count) > count
        if ranks_choices or (self.is_disaggregated and count > 1):
            shared = _SharedRequest(self, rules)
            return [_SharedChoice(shared, index) for index in range(count)]
        return [_OwnRequests(self, rules, index, cache_may_be_spoilt) for index in range(count)]

    def submit(self, rules: Rules, submission: Submission, params: Any, **changes: Any) -> "_Request":
        params.stop = None  # the turn applies stop strings, to the answer alone
        params.stop_token_ids = copy.copy(params.stop_token_ids)  # upstream extends it in place
        params.max_tokens = submission.max_tokens
        params.guided_decoding = grammar.fitted(params.guided_decoding, rules.answer_format, submission)
        arguments = self.arguments | {"sampling_params": params} | changes
        if submission.prefix:
            prompt, inputs = [*self.prompt, *submission.prefix], arguments["inputs"]
            arguments["inputs"] = inputs | {"prompt_token_ids": prompt} if isinstance(inputs, dict) else prompt
            params.min_tokens = None
        if postproc := copy.copy(arguments.get("_postproc_params")):
            postproc.post_processor, postproc.postproc_args = take_news, copy.copy(postproc.postproc_args)
            arguments["_postproc_params"] = postproc
        return _Request(self, self.generate(self.llm, **arguments), is_first=not submission.prefix)


class _Request:
    def __init__(self, call: EngineCall, promise: Any, *, is_first: bool) -> None:
        self._call, self._promise, self._is_first = call, promise, is_first
        self._cursors = types.SimpleNamespace()
        self._last_news: News | None = None
        self._results = aiter(promise)
        self._aborted = False

    def __aiter__(self) -> "_Request":
        return self

    async def __anext__(self) -> Step:
        return _step(*(await self.next_news()).outputs[0])

    async def next_news(self) -> News:
        result = await anext(self._results)
        if error := getattr(result, "error", None):
            raise RuntimeError(error)
        news = getattr(result.outputs[0], "_postprocess_result", None)
        if not isinstance(news, News):
            news = take_news(result, self._cursors)
        elif news is self._last_news:
            raise RuntimeError("the postprocess worker returned nothing")
        if self._last_news is None:
            self._call.on_first_token()
        self._last_news = news
        if self._is_first:
            self._call.usage.cached_tokens = news.cached_tokens
        if self._promise.finished:
            self._call.finished.append(self._promise)
        return news

    def abort(self) -> None:
        if self._promise.finished or self._aborted:
            return
        self._aborted = True
        try:
            self._promise.abort()
        except Exception:
            logger.exception("Aborting an engine request failed")


def _step(tokens: list[int], finish: Any) -> Step:
    if finish not in (None, "stop", "length"):
        raise RuntimeError(f"the request ended as {finish!r}")
    return Step(tokens, finish)


class _OwnRequests:
    """Each attempt at one choice is a streamed request of its own, since an abort ends all choices of a request."""

    def __init__(self, call: EngineCall, rules: Rules, index: int, cache_may_be_spoilt: bool) -> None:
        self._call, self._rules, self._index = call, rules, index
        self._salts = cache_may_be_spoilt and call.takes_cache_salt
        self._changes: dict[str, Any] = {"streaming": True}

    @property
    def can_resubmit(self) -> bool:
        return not self._call.is_disaggregated  # a generation server cannot prefill a longer prompt

    def limit_exceeded_by(self, prefix_length: int) -> str | None:
        args, length = self._call.llm.args, len(self._call.prompt) + prefix_length
        per_rank = length / getattr(getattr(args, "parallel_config", None), "cp_size", 1)
        limit = getattr(args, "max_num_tokens", None)
        if limit and per_rank > limit and not getattr(args, "enable_chunked_prefill", False):
            return f"max_num_tokens ({limit}; this needs {length}) or set enable_chunked_prefill"
        limit = getattr(args, "max_seq_len", None)
        return f"max_seq_len ({limit}; this needs over {length})" if limit and length >= limit else None

    def submit(self, submission: Submission) -> Attempt:
        params = copy.copy(self._call.params)
        params.n = params.best_of = 1
        if params.seed is not None:
            params.seed += self._index  # or the choices would all be the same
        if submission.after_damage and self._salts:
            self._changes["cache_salt"] = uuid.uuid4().hex
        return self._call.submit(self._rules, submission, params, **self._changes)


class _SharedRequest:
    """Choices that the engine ranks against each other, or prefilled elsewhere, must stay in one request."""

    def __init__(self, call: EngineCall, rules: Rules) -> None:
        submission = Submission(max_tokens=rules.max_tokens)
        self.request = call.submit(rules, submission, copy.copy(call.params), streaming=False)
        self._lock = asyncio.Lock()
        self._outputs: dict[int, tuple[list[int], str | None]] = {}
        self._call = call

    async def output(self, index: int) -> Step:
        async with self._lock:
            while not self._call.finished:
                for choice, (tokens, finish) in enumerate((await self.request.next_news()).outputs):
                    earlier, ended = self._outputs.get(choice, ([], None))
                    self._outputs[choice] = (earlier, ended) if ended else (earlier + tokens, finish)
        return _step(*self._outputs[index])


class _SharedChoice:
    can_resubmit = False

    def __init__(self, shared: _SharedRequest, index: int) -> None:
        self._shared, self._index = shared, index

    def limit_exceeded_by(self, prefix_length: int) -> None:
        return None

    def submit(self, submission: Submission) -> Attempt:
        return self

    async def __aiter__(self) -> AsyncIterator[Step]:
        yield await self._shared.output(self._index)

    def abort(self) -> None:
        self._shared.request.abort()
