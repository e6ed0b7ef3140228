"""Hook `stream-adapter`: `HarmonyStreamState.process_token_batch` reads with our decoder."""

import functools
import inspect
from typing import Any

from ...api.chat import tool_call
from ...harmony.eager import EagerDecoder
from ...harmony.transcript import Kind
from ..patcher import Patcher, find
from .adapter import fail, offer_of
from .state import STATE
from .vocabulary import ADAPTER_MODULE, vocabulary_of


def install(patcher: Patcher) -> None:
    state_class = find(ADAPTER_MODULE, "HarmonyStreamState")
    original_init = state_class.__init__
    original_batch = state_class.process_token_batch
    signature = inspect.signature(original_init)

    @functools.wraps(original_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original_init(self, *args, **kwargs)
        given = signature.bind(self, *args, **kwargs).arguments
        offer = offer_of(given.get("available_tools"), given.get("tool_choice"))
        self._harmony_stream = _Stream(str(given["request_id"]), EagerDecoder(vocabulary_of(given["encoding"]), offer))

    @functools.wraps(original_batch)
    def process_token_batch(self: Any, tokens: list[int]) -> Any:
        if not hasattr(self, "_harmony_stream"):  # it began before the hook was applied
            return original_batch(self, tokens)
        deltas = self._harmony_stream.deltas(tokens)
        self.tokens_processed = getattr(self, "tokens_processed", 0) + len(tokens)
        for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
            # Later releases read this to choose the finish reason.
            getattr(self, "tool_calls", {})[call["id"]] = {"id": call["id"], "index": call["index"], **call["function"]}
        return deltas

    patcher.replace(state_class, "__init__", __init__)
    patcher.replace(state_class, "process_token_batch", process_token_batch)


class _Stream:
    def __init__(self, request_id: str, decoder: EagerDecoder) -> None:
        self._request_id, self._decoder = request_id, decoder
        self._calls_sent = self._faults_logged = 0

    def deltas(self, tokens: list[int]) -> list[dict[str, Any]]:
        decoder = self._decoder
        deltas: list[dict[str, Any]] = [
            {"reasoning" if kind is Kind.REASONING else "content": text} for kind, text in decoder.feed(tokens)
        ]
        if decoder.transcript.called:
            for call in decoder.transcript.calls[self._calls_sent :]:
                deltas.append({"tool_calls": [tool_call(call) | {"index": self._calls_sent}]})
                self._calls_sent += 1
        if new_faults := list(decoder.faults)[self._faults_logged :]:
            self._faults_logged += len(new_faults)
            STATE.ledger.record_faults(self._request_id, new_faults, "via=process_token_batch")
            if decoder.damage:
                fail(decoder.damage)
        return deltas
