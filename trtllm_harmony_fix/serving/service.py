"""Answers a request on any of our routes: the body becomes a Request, a prompt and turns, and then the reply."""

import asyncio
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, runtime_checkable

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from ..api.body import compact, parse_object
from ..api.call_ids import CallIds
from ..api.limits import MAX_TOKENS_OF_CHOICES, too_large
from ..api.request import Parsed, Request
from ..harmony.history import Entry
from ..turn.engine import PromptTooLong
from ..turn.options import HOLD_ARGUMENTS
from ..turn.repetition import LOOP_LIMITS, LoopLimits
from ..turn.result import TurnResult
from ..turn.runner import Turn
from ..turn.schemas import SchemaChecker
from .access import key_name_of, owner_of
from .admission import CONSTRAINTS, IGNORED_HEADER
from .asgi import REQUEST_ID, json_response, path_of, with_header
from .backend import Backend, Job, PromptLimit
from .formats import check_formats
from .meter import Meter
from .metrics import Metrics, RequestLabel
from .prompts import Prompt, PromptWriter, refuse_huge_history
from .read_ahead import ReadAhead, shared_length
from .reasoning_memory import ReasoningMemory, RestoredHistory
from .recorder import Recorder
from .reply import Reply
from .turn_queue import Place, TurnQueue

logger = logging.getLogger(__name__)
T = TypeVar("T")
Parse = Callable[[dict[str, Any], str], Parsed]
# A key in the ASGI scope of the self-test's requests. Its value is a callback that gets each turn instead of the
# metrics.
OBSERVER = "trtllm_harmony.observer"
_SMALL_BODY = 8 << 10  # bytes; even the worst text of this size cannot hold up other streams
_NAMES_LOGGED = 256
_ASK_FOR_TRUNCATION = ("truncation", "truncate_prompt_tokens")


@dataclass(frozen=True)
class ServiceSettings:
    resumes: int = 2
    hold_arguments: int | None = HOLD_ARGUMENTS
    loop_limits: LoopLimits | None = LOOP_LIMITS
    reasoning_effort: str | None = None
    remembers_reasoning: bool = False


@runtime_checkable
class _MayShareRequest(Protocol):
    shared_sequences: int  # sequences in the engine request that all choices share; 0 if each choice has its own


class Service:
    def __init__(
        self,
        backend: Backend,
        settings: ServiceSettings,
        metrics: Metrics,
        recorder: Recorder | None = None,
        read_ahead: ReadAhead | None = None,
        queue: TurnQueue | None = None,
    ) -> None:
        self._backend, self._settings, self._metrics, self._recorder = backend, settings, metrics, recorder
        self._read_ahead, self._queue, self._checker = read_ahead, queue or TurnQueue(), SchemaChecker()
        self._prompts = PromptWriter(backend.vocabulary, settings.reasoning_effort)
        self._memory = ReasoningMemory() if settings.remembers_reasoning else None
        # One thread, because each further one would make the event loop wait longer for the GIL.
        self._thread = ThreadPoolExecutor(1, "harmony-prompt")
        self._known_fields = {*backend.known_fields, *CONSTRAINTS, *_ASK_FOR_TRUNCATION}
        self._logged: set[str] = set()

    async def answer(self, parse: Parse, raw: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        """Answers one request. An error that comes before the reply has begun may be raised as a Failure."""
        started, key = time.monotonic(), key_name_of(scope)
        self._queue.refuse_if_full(key)  # before any work on the body
        (request, new_writer), job = await self._compute(size := _reading_size(raw), self._read, parse, raw, scope)
        owner, given = owner_of(scope), job.given_prompt
        prompt = await self._fitting_prompt(request, owner, size, given)
        if job.ignored:
            send = with_header(send, IGNORED_HEADER, ",".join(job.ignored))
        if request.choices * prompt.length > MAX_TOKENS_OF_CHOICES:
            raise too_large("n", f"times the prompt's tokens is more than {MAX_TOKENS_OF_CHOICES}.")
        await check_formats(request, job, self._checker)
        if prefilled := await self._prefill_only(key, request, job, prompt):
            return await json_response(compact(prefilled))(scope, receive, send)
        self._metrics.totals["reasoning_restored"] += len(prompt.history.restored)
        if self._read_ahead:
            self._read_ahead.note_prompt(owner, prompt.tokens)
        turns = [Turn(engine, job.vocabulary, job.options, self._checker) for engine in job.engines(prompt.tokens)]
        writer = new_writer(meter := Meter(started, prompt.length, job, turns))
        label = RequestLabel(path_of(scope), Headers(scope=scope).get(REQUEST_ID), key)
        record = scope.get(OBSERVER) or functools.partial(self._record, label, meter)

        def on_results(results: Sequence[TurnResult]) -> None:
            self._remember(owner, writer.call_ids, results)
            if not given and OBSERVER not in scope:
                self._offer_next_prompt(owner, key, request, prompt, job, results[0])

        reply = Reply(turns, writer, record, job.report, meter.note_step, on_results, self._join(key, job, len(turns)))
        return await reply(scope, receive, send)

    async def count_tokens(self, parse: Parse, raw: bytes, owner: str) -> int:
        request, _ = await self._compute(
            size := _reading_size(raw), lambda: parse(parse_object(raw), self._backend.model)
        )
        limit = self._backend.prompt_limit(request)
        return (await self._prompt(self._prompts.count, request, owner, size, limit)).length

    def close(self) -> None:
        self._checker.close()
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self._recorder:
            self._recorder.close()

    async def _compute(self, size: int, work: Callable[..., T], *arguments: Any) -> T:
        if size <= _SMALL_BODY:
            return work(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def _join(self, key: str, job: Job, choices: int) -> list[Place]:
        self._queue.refuse_if_full(key, choices)
        if isinstance(job, _MayShareRequest) and job.shared_sequences:
            return [self._queue.join(key, job.shared_sequences)] * choices
        return [self._queue.join(key) for _ in range(choices)]

    async def _prefill_only(self, key: str, request: Request, job: Job, prompt: Prompt) -> dict[str, Any] | None:
        role = request.other_fields.get("disaggregated_params")
        if not isinstance(role, dict) or role.get("request_type") != "context_only":
            return None
        async with self._queue.slot(key):
            return await job.prefill_only(prompt.tokens)

    def _read(self, parse: Parse, raw: bytes, scope: Scope) -> tuple[Parsed, Job]:
        settings = self._settings
        request, writer = parse(parse_object(raw), self._backend.model)
        unknown = [name for name in request.other_fields if name not in self._known_fields]
        self._log_once("The field %a is not known here, and is ignored.", unknown)
        self._log_once("Tools of type %a cannot run here, so the model is not offered them.", request.hosted_tools)
        unknown_types = {entry.unknown_type for entry in request.conversation.entries} - {""}
        self._log_once("The role or type %a is not known here. The model sees its text, if it has any.", unknown_types)
        options = dataclasses.replace(
            request.options,
            resumes=settings.resumes,
            hold_arguments=settings.hold_arguments if request.options.streamed else None,
            loop_limits=settings.loop_limits,
        )
        request = dataclasses.replace(request, options=options)
        return Parsed(request, writer), self._backend.job(request, scope)

    def _log_once(self, message: str, names: Iterable[str]) -> None:
        for name in names:
            if (line := message % name[:60]) not in self._logged and len(self._logged) < _NAMES_LOGGED:
                self._logged.add(line)
                logger.warning("%s", line)

    async def _fitting_prompt(self, request: Request, owner: str, size: int, given: list[int]) -> Prompt:
        limit, write = self._backend.prompt_limit(request), self._prompts.write
        try:
            prompt = Prompt(given, len(given)) if given else await self._prompt(write, request, owner, size, limit)
            if limit and prompt.length > limit.longest:
                raise PromptTooLong(prompt.length, limit.tokens, limit.setting)
        except PromptTooLong as error:
            for name in _ASK_FOR_TRUNCATION:
                if request.other_fields.get(name, "disabled") != "disabled":
                    error.advice = f"This server never shortens a conversation, so `{name}` is not done."
            raise
        return prompt

    def _recall(self, request: Request, owner: str, limit: PromptLimit | None) -> RestoredHistory:
        refuse_huge_history(entries := request.conversation.entries, limit)
        return self._memory.recall(owner, entries) if self._memory else RestoredHistory(entries)

    async def _prompt(
        self, write: Callable[..., Prompt], request: Request, owner: str, body_size: int, limit: PromptLimit | None
    ) -> Prompt:
        # Text from stored responses or from remembered reasoning adds to the work, so the body's size is not enough.
        history = await self._compute(
            body_size + _size(request.conversation.entries), self._recall, request, owner, limit
        )
        return await self._compute(body_size + _size(history.entries), write, request, history, limit)

    def _remember(self, owner: str, ids: CallIds, results: Sequence[TurnResult]) -> None:
        if self._memory:
            for choice, codes in ids.codes.items():
                self._memory.remember(owner, results[choice].events, codes)

    def _offer_next_prompt(
        self, owner: str, key: str, request: Request, prompt: Prompt, job: Job, result: TurnResult
    ) -> None:
        if not self._read_ahead or result.calls or not result.content or not (read := job.prefix_reader()):
            return
        limit = self._backend.prompt_limit(request)

        def encode() -> tuple[list[int], int]:
            tokens = self._prompts.next_start(request, prompt, result.content)
            if limit and len(tokens) >= limit.longest:
                return [], 0  # the next request will be refused
            cached = shared_length(tokens, prompt.tokens)
            follows_as_written = cached == len(prompt.tokens) and not result.reasoning
            return tokens, len(tokens) if follows_as_written else cached

        async def read_in_a_slot(tokens: list[int]) -> int:
            async with self._queue.slot(key):
                return await read(tokens)

        size = _size(prompt.history.entries) + len(result.content) + len(prompt.tokens)
        self._read_ahead.offer(owner, read_in_a_slot, functools.partial(self._compute, size, encode))

    def _record(self, label: RequestLabel, meter: Meter, request_id: str, turn: Turn) -> None:
        self._metrics.record(request_id, label, meter, turn)
        if self._recorder:
            self._recorder.offer(request_id, turn)


def _reading_size(raw: bytes) -> int:
    """The size that decides whether a body is parsed on the prompt thread.

    A short body with `previous_response_id` counts as large, since it can lead to a long stored conversation.
    """
    return len(raw) + _SMALL_BODY if len(raw) <= _SMALL_BODY and b"previous_response_id" in raw else len(raw)


def _size(entries: Iterable[Entry]) -> int:
    return sum(len(entry.text) for entry in entries)
