"""Hook `output-adapter`: `HarmonyAdapter.harmony_output_to_openai` reads with our decoder."""

import functools
from typing import Any

from ...api.chat import tool_call
from ...harmony.decoder import Decoder
from ...harmony.faults import Fault
from ...harmony.tokens import STOP_TOKENS
from ...harmony.transcript import Kind
from ..patcher import Patcher, find
from .adapter import fail, offer_of
from .state import STATE
from .vocabulary import ADAPTER_MODULE, vocabulary_of


def install(patcher: Patcher) -> None:
    adapter_class = find(ADAPTER_MODULE, "HarmonyAdapter")
    original = adapter_class.harmony_output_to_openai

    @functools.wraps(original)
    def harmony_output_to_openai(
        self: Any, harmony_output_tokens: list[int], available_tools: Any = None, tool_choice: Any = None, **more: Any
    ) -> Any:
        if getattr(self, "harmony_output", False):  # the caller asked for raw Harmony
            return original(self, harmony_output_tokens, available_tools, tool_choice, **more)
        decoder = Decoder(vocabulary_of(self.encoding), offer_of(available_tools, tool_choice))
        return _message(decoder, harmony_output_tokens)

    patcher.replace(adapter_class, "harmony_output_to_openai", harmony_output_to_openai)


def _message(decoder: Decoder, tokens: list[int]) -> dict[str, Any]:
    texts = decoder.feed(tokens)
    # We get no finish reason and often no stop token, so damage at the very end may only be a cut by max_tokens.
    is_certain = decoder.damage is not None or (bool(tokens) and tokens[-1] in STOP_TOKENS)
    texts += decoder.finish()
    STATE.ledger.record_faults("unknown", decoder.faults, "via=harmony_output_to_openai")
    message: dict[str, Any] = {
        "role": "assistant",
        "content": "".join(t for kind, t in texts if kind is not Kind.REASONING),
    }
    if reasoning := "".join(text for kind, text in texts if kind is Kind.REASONING):
        message["reasoning"] = reasoning
    if calls := decoder.transcript.calls:
        message["tool_calls"] = [tool_call(call) for call in calls]
    if decoder.damage:
        if is_certain or decoder.damage is Fault.TOKEN_LOOP:
            fail(decoder.damage)
        message["_harmony_parsing_failed"] = True
    return message
