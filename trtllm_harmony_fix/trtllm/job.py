"""One request's dealings with TensorRT-LLM: its engine requests, and the figures that upstream keeps of them."""

import asyncio
import copy
import logging
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from starlette.requests import Request as HttpRequest

from ..api.request import Request, new_id
from ..harmony.faults import Fault
from ..harmony.tokens import Vocabulary
from ..serving.backend import Drafts, ReadPrefix
from ..serving.service import OBSERVER
from ..turn.engine import Engine, Submission
from ..turn.result import TurnError
from .attempts import EngineCall, EngineRequest, OwnRequests, SharedChoice, SharedRequest
from .lookup import Upstream

logger = logging.getLogger(__name__)
_CACHE_ARGUMENTS = ("cache_salt", "lora_request", "conversation_params", "scheduling_params")
_ABORT_SECONDS = 2.0  # an aborted request ends at its next step, and only then has figures


class EngineJob:
    def __init__(
        self,
        upstream: Upstream,
        call: EngineCall,
        request: Request,
        http: HttpRequest,
        vocabulary: Vocabulary,
        ignored: Collection[str],
        values_in_force: Mapping[str, Any],
    ) -> None:
        self.ignored, self.values_in_force = ignored, values_in_force
        self.options, self.vocabulary = request.options, vocabulary
        self._upstream, self._call, self._request, self._http = upstream, call, request, http
        self.given_prompt = call.prompt
        self.shared_sequences = _sequences(call.params) if call.shares_request else 0
        call.on_first_step = self._note_first_step

    @property
    def cached_tokens(self) -> int:
        return min((tally.cached_tokens for tally in self._call.tallies if tally.steps), default=0)

    @property
    def drafts(self) -> Drafts | None:
        if not (length := self._call.draft_length):
            return None
        # A request's first step has no drafts, and every step gives one token that was not drafted.
        tallies = [tally for tally in self._call.tallies if tally.steps]
        proposed = length * sum(tally.steps - 1 for tally in tallies)
        return Drafts(proposed, min(proposed, sum(max(0, tally.tokens - tally.steps) for tally in tallies)))

    def engines(self, prompt: list[int]) -> Sequence[Engine]:
        call, count = self._call, self._request.choices
        call.prompt = prompt
        if call.shares_request:
            shared = SharedRequest(call)
            return [SharedChoice(shared, index) for index in range(count)]
        return [OwnRequests(call, index) for index in range(count)]

    async def prefill_only(self, prompt: list[int]) -> dict[str, Any] | None:
        """Runs a disaggregated `context_only` request and returns its reply.

        None for any other request. We answer these too, because the generation server must get the cache of the very
        prompt that we would render.
        """
        if getattr(self._call.arguments.get("disaggregated_params"), "request_type", None) != "context_only":
            return None
        call = self._call
        call.prompt = prompt
        call.postproc = None  # the whole output must come back, with its disaggregated parameters
        request = call.submit(
            0, Submission(max_tokens=self.options.max_tokens), copy.copy(call.params), streaming=False
        )
        try:
            await request.next_output()
        except RuntimeError as error:
            logger.error("The engine failed a request. %s", error)
            raise TurnError(Fault.ENGINE_ERROR, f"{error}.", retry_may_help=True) from error
        finally:
            request.abort()
        await self.report()
        output, length = request.promise.outputs[0], len(call.prompt)
        choice = {"index": 0, "message": {"role": "assistant", "content": ""}, "finish_reason": output.finish_reason}
        if handover := getattr(output, "disaggregated_params", None):
            choice["disaggregated_params"] = self._upstream.from_engine_disaggregated(handover).model_dump(mode="json")
        usage = {"prompt_tokens": length, "completion_tokens": 1, "total_tokens": length + 1}
        return {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self._request.model,
            "choices": [choice],
            "usage": usage | {"prompt_tokens_details": {"cached_tokens": self.cached_tokens}},
            "prompt_token_ids": call.prompt,
        }

    def prefix_reader(self) -> ReadPrefix:
        """A function that reads a prompt into the KV cache, by asking the engine for one token.

        It uses this request's cache, but not its grammar or sampling. It holds no reference to this request's prompt.
        """
        call = self._call
        generate, health, postproc, sampling_params = call.generate, call.health, call.postproc, type(call.params)
        arguments = {name: value for name, value in call.arguments.items() if name in _CACHE_ARGUMENTS}

        async def read(tokens: list[int]) -> int:
            health.raise_if_ended()
            params = sampling_params(max_tokens=1, detokenize=False)
            more = {"_postproc_params": postproc()} if postproc else {}
            promise = generate(inputs=tokens, sampling_params=params, streaming=False, **arguments, **more)
            return (await EngineRequest(promise, health).next_output()).cached_tokens

        return read

    async def report(self) -> None:
        """Feeds upstream's per-request metrics, as its own handler would have done."""
        extract, is_wanted = self._upstream.extract_metrics, self._upstream.llm.args.return_perf_metrics
        if not (extract and is_wanted) or OBSERVER in self._http.scope or self._call.health.has_ended:
            return
        for request in self._call.latest.values():
            try:
                if request.has_output and not request.promise.finished:
                    await asyncio.wait_for(_drain(request.promise), _ABORT_SECONDS)
                if request.has_output:
                    await extract(request.promise, self._http)
            except Exception as error:
                logger.warning("Upstream's metrics could not record a request: %r", error)

    def _note_first_step(self) -> None:
        if clock := self._upstream.clock:
            self._http.state.server_first_token_time = clock()


def _sequences(params: Any) -> int:
    """How many places in the batch an engine request takes. All its beams share one."""
    return 1 if getattr(params, "use_beam_search", False) else int(max(params.n, params.best_of or 0))


async def _drain(promise: Any) -> None:
    async for _ in promise:
        pass
