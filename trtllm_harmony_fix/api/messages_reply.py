"""Writes a reply of /v1/messages."""

from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quote
from typing import Any

from ..harmony.events import CallStart, Kind, Text
from ..harmony.tools import Call
from ..turn.result import Event, TurnResult
from .blocks import BlockWriter
from .body import compact
from .call_ids import CallIds
from .errors import Failure, anthropic_error
from .reasoning import ReasoningDisplay, packed
from .request import Usage, new_id
from .tools import free_form_arguments, is_json_object

_SIGNATURE = "unsigned"  # proxies drop a thinking block that has no signature
_DELTAS = {
    Kind.REASONING: '"type":"thinking_delta","thinking"',
    Kind.ANSWER: '"type":"text_delta","text"',
    Kind.CALL: '"type":"input_json_delta","partial_json"',
}


class MessagesWriter(BlockWriter):
    def __init__(self, model: str, max_tokens: int | None, reasoning: ReasoningDisplay, usage: Usage) -> None:
        super().__init__(reasoning)
        self.id, self.call_ids = new_id("msg_"), CallIds("toolu_")
        self._model, self._max_tokens, self._usage = model, max_tokens, usage
        self._block: dict[str, Any] = {}
        self._finished: list[str] = []  # the finished content blocks, as JSON

    def opening(self) -> str:
        message = self._message({"stop_reason": None, "stop_sequence": None, "content": []}, None)
        return _event("message_start", message=message)

    def write(self, choice: int, events: Sequence[Event]) -> str:
        """Writes a preamble as part of the answer, because Messages has only one kind of text block."""
        return super().write(choice, [_as_answer(event) for event in events])

    def keep_alive(self) -> str:
        return _event("ping")

    def closing(self, results: Sequence[TurnResult]) -> str:
        (result,) = results
        frames = self.write(0, result.last_events) + self._end()
        ending = _event("message_delta", delta=self._stop(result), usage=self._totals(result))
        return frames + ending + _event("message_stop")

    def failure(self, error: Failure) -> str:
        return _event("error", error=anthropic_error(error)["error"])

    def body(self, results: Sequence[TurnResult]) -> str:
        (result,) = results
        self.write(0, result.events)
        self._end()
        return _with_raw(self._message(self._stop(result), result), "content", f"[{','.join(self._finished)}]")

    def _call(self, event: CallStart | Call) -> str:
        if isinstance(event, Call) and self._kind is not Kind.CALL and not is_json_object(event.arguments):
            # `input` must be an object here, but a replayed capture may hold a call to a free-form tool.
            event = Call(event.name, free_form_arguments(event.arguments))
        return super()._call(event)

    def _open(self, kind: Kind, tool: str) -> str:
        if kind is Kind.CALL:
            self._block = {"type": "tool_use", "id": self.call_ids.new(), "name": tool}
            return self._block_event("start", content_block=self._block | {"input": {}})
        is_thinking = kind is Kind.REASONING
        self._block = (
            {"type": "thinking", "thinking": "", "signature": ""} if is_thinking else {"type": "text", "text": ""}
        )
        return self._block_event("start", content_block=self._block)

    def _delta(self, text: str) -> str:
        delta = f'"index":{len(self._finished)},"delta":{{{_DELTAS[self._kind or Kind.ANSWER]}:{quote(text)}}}'
        return f'event: content_block_delta\ndata: {{"type":"content_block_delta",{delta}}}\n\n'

    def _close(self, text: str, *, is_whole: bool) -> str:
        frames = self._block_event("stop")
        if self._kind is Kind.CALL:
            block = _with_raw(self._block, "input", text)  # parsing the arguments would round their numbers
        elif self._kind is Kind.REASONING:
            shown, signature = ("", packed(text)) if self._is_packing else (text, _SIGNATURE)
            frames = self._block_event("delta", delta={"type": "signature_delta", "signature": signature}) + frames
            block = compact(self._block | {"thinking": shown, "signature": signature})
        else:
            block = compact(self._block | {"text": text})
        self._finished.append(block)
        return frames

    def _block_event(self, stage: str, **fields: Any) -> str:
        return _event(f"content_block_{stage}", index=len(self._finished), **fields)

    def _message(self, stop: dict[str, Any], result: TurnResult | None) -> dict[str, Any]:
        identity = {"id": self.id, "type": "message", "role": "assistant", "model": self._model}
        return identity | stop | {"usage": self._totals(result)}

    def _stop(self, result: TurnResult) -> dict[str, Any]:
        if result.truncated:
            is_at_limit = self._max_tokens is not None and result.tokens >= self._max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        else:
            reason = "tool_use" if result.calls else "end_turn" if result.stop_string is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": result.stop_string if reason == "stop_sequence" else None}

    def _totals(self, result: TurnResult | None) -> dict[str, Any]:
        cached = self._usage.cached_tokens
        return {
            "input_tokens": self._usage.prompt_tokens - cached,  # Anthropic's count leaves out cached tokens
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": result.tokens if result else 0,
            "output_tokens_details": {"thinking_tokens": result.reasoning_tokens if result else 0},
        }


def _as_answer(event: Event) -> Event:
    if isinstance(event, Text) and event.kind is Kind.PREAMBLE:
        return Text(Kind.ANSWER, event.text, event.is_separator)
    return event


def _with_raw(fields: dict[str, Any], name: str, json_text: str) -> str:
    return f'{compact(fields)[:-1]},"{name}":{json_text}}}'


def _event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {compact({'type': kind, **fields})}\n\n"
