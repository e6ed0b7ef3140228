"""Hook `output-adapter`: `HarmonyAdapter.harmony_output_to_openai` reads with our parser."""

from typing import Any

from ...api.call_ids import CallIds
from ...api.chat_reply import tool_call
from ...harmony.events import Halt, Kind, Noted
from ...harmony.faults import Fault
from ...harmony.parser import Parser
from ...harmony.tokens import STOP_TOKENS
from ...serving.metrics import Metrics
from ...trtllm.lookup import locate
from ...trtllm.vocabulary import vocabulary_of
from ...turn.result import text_in
from ..patcher import Function, Patcher
from .adapter import fail, tools_of


def install(patcher: Patcher, metrics: Metrics) -> None:
    @patcher.wrap(*locate("harmony_output_to_openai"))
    def harmony_output_to_openai(
        original: Function,
        self: Any,
        harmony_output_tokens: list[int],
        available_tools: Any = None,
        tool_choice: Any = None,
        **more: Any,
    ) -> Any:
        if getattr(self, "harmony_output", False):  # the caller asked for raw Harmony
            return original(self, harmony_output_tokens, available_tools, tool_choice, **more)
        parser = Parser(vocabulary_of(self.encoding), tools_of(available_tools, tool_choice))
        return _message(parser, harmony_output_tokens, metrics)


def _message(parser: Parser, tokens: list[int], metrics: Metrics) -> dict[str, Any]:
    events = [event for token in tokens for event in parser.read(token)]
    # We get no finish reason and often no stop token, so damage at the very end may only be a cut by max_tokens.
    is_certain = any(isinstance(event, Halt) for event in events) or (bool(tokens) and tokens[-1] in STOP_TOKENS)
    events += parser.finish()
    faults = dict.fromkeys(event.fault for event in events if isinstance(event, Noted | Halt))
    metrics.record_faults("unknown", faults, "via=harmony_output_to_openai")
    message: dict[str, Any] = {"role": "assistant", "content": text_in(events, Kind.PREAMBLE, Kind.ANSWER)}
    if reasoning := text_in(events, Kind.REASONING):
        message["reasoning"] = reasoning
    if calls := parser.progress.calls:
        message["tool_calls"] = [tool_call(call, CallIds().new()) for call in calls]
    if events and isinstance(halt := events[-1], Halt):
        if is_certain or halt.fault is Fault.TOKEN_LOOP:
            fail(halt.fault)
        message["_harmony_parsing_failed"] = True
    return message
