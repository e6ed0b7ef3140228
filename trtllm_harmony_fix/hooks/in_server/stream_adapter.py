"""Hook `stream-adapter`: `HarmonyStreamState.process_token_batch` reads with our parser."""

import inspect
from typing import Any

from ...api.call_ids import CallIds
from ...api.chat_reply import tool_call
from ...harmony.eager import EagerParser
from ...harmony.events import Halt, Kind, Noted, Segment, Text
from ...harmony.faults import Fault
from ...harmony.tools import Call
from ...serving.metrics import Metrics
from ...trtllm.lookup import locate
from ...trtllm.vocabulary import vocabulary_of
from ..patcher import Function, Patcher
from .adapter import fail, tools_of


def install(patcher: Patcher, metrics: Metrics) -> None:
    @patcher.wrap(*locate("build_stream_state"))
    def __init__(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        given = inspect.signature(original).bind(self, *args, **kwargs).arguments
        tools = tools_of(given.get("available_tools"), given.get("tool_choice"))
        parser = EagerParser(vocabulary_of(given["encoding"]), tools)
        self._harmony_stream = _AdapterStream(str(given["request_id"]), parser, metrics)

    @patcher.wrap(*locate("process_token_batch"))
    def process_token_batch(original: Function, self: Any, tokens: list[int]) -> Any:
        if not hasattr(self, "_harmony_stream"):  # this stream began before the hook was applied
            return original(self, tokens)
        deltas = self._harmony_stream.deltas(tokens)
        self.tokens_processed = getattr(self, "tokens_processed", 0) + len(tokens)
        for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
            # Later releases read `tool_calls` to choose the finish reason.
            getattr(self, "tool_calls", {})[call["id"]] = {"id": call["id"], "index": call["index"], **call["function"]}
        return deltas


class _AdapterStream:
    def __init__(self, request_id: str, parser: EagerParser, metrics: Metrics) -> None:
        self._request_id, self._parser, self._metrics = request_id, parser, metrics
        self._calls_sent = 0
        self._faults: set[Fault] = set()

    def deltas(self, tokens: list[int]) -> list[dict[str, Any]]:
        deltas: list[dict[str, Any]] = []
        for event in self._parser.feed(tokens):
            if isinstance(event, Text):
                deltas.append({"reasoning" if event.kind is Kind.REASONING else "content": event.text})
            elif isinstance(event, Segment) and event.kind is Kind.CALL:
                call = tool_call(Call(event.tool, event.text), CallIds().new())
                deltas.append({"tool_calls": [call | {"index": self._calls_sent}]})
                self._calls_sent += 1
            elif isinstance(event, Noted | Halt) and event.fault not in self._faults:
                self._faults.add(event.fault)
                self._metrics.record_faults(self._request_id, [event.fault], "via=process_token_batch")
            if isinstance(event, Halt):
                fail(event.fault)
        return deltas
