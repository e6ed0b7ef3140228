"""Folds a reply of /v1/messages, Anthropic's API, into what a client would make of it."""

import json
from typing import Any

from .client import Exchange
from .replies import MAX_TOKEN_COUNT, FoldedReply, fold, read_usage, token_count

_FINISHES = {"tool_use": "tool_calls", "max_tokens": "length", "model_context_window_exceeded": "length"}
_BLOCK_OF_DELTA = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "thinking",
    "input_json_delta": "tool_use",
}


def read_messages(exchange: Exchange) -> FoldedReply:
    stream = _MessagesEvents(exchange.event_names)
    reply = fold(exchange, _body, stream.read, api="Anthropic")
    if exchange.events is not None and not reply.error:
        stream.end(reply)
    return reply


def _body(reply: FoldedReply, body: Any) -> None:
    if body.get("error"):
        reply.error = json.dumps(body["error"])
        return
    for block in body["content"]:
        _add_block(reply, block)
    _add_ending(reply, body, body.get("usage"))


def _add_block(reply: FoldedReply, block: Any) -> None:
    if block["type"] == "tool_use":
        arguments = json.dumps(block["input"], ensure_ascii=False)
        reply.calls.append({"id": block.get("id"), "name": block["name"], "arguments": arguments})
    elif block["type"] == "text":
        reply.content += block["text"]
    elif block["type"] == "thinking":
        reply.reasoning += block["thinking"]
        reply.signature = block.get("signature") or reply.signature


def _add_ending(reply: FoldedReply, holder: Any, usage: Any) -> None:
    if reason := holder.get("stop_reason"):
        reply.finish = _FINISHES.get(reason, "stop")
    read_usage(reply, usage, "input_tokens", "output_tokens")
    reply.cached_tokens = token_count(usage, "cache_read_input_tokens")
    if reply.prompt_tokens is not None:  # Anthropic's `input_tokens` leaves out cached tokens
        reply.prompt_tokens = min(reply.prompt_tokens + (reply.cached_tokens or 0), MAX_TOKEN_COUNT)


class _MessagesEvents:
    def __init__(self, event_names: list[str]) -> None:
        self._names = iter(event_names)
        self._last: str | None = None
        self._blocks = 0
        self._open: dict[int, str] = {}  # each block's type, by index
        # Each call and the pieces of its arguments, by the index of its block.
        self._calls: dict[int, tuple[dict[str, Any], list[str]]] = {}

    def read(self, reply: FoldedReply, event: Any) -> None:
        kind, name = "error" if event.get("error") else event["type"], next(self._names)
        if kind == "error":
            reply.error = json.dumps(event.get("error") or event)
            return
        if name != kind:
            reply.breach("an event's name is not its type, so Anthropic's clients skip it")
        if kind == "ping":
            return
        if (kind == "message_start") != (self._last is None) or self._last == "message_stop":
            reply.breach("the events do not run from message_start to message_stop")
        self._last = kind
        if kind == "content_block_start":
            self._start(reply, event["index"], event["content_block"])
        elif kind in ("content_block_delta", "content_block_stop") and event["index"] not in self._open:
            reply.breach("an event names a block that is not open")
        elif kind == "content_block_delta":
            self._add(reply, event["index"], event["delta"])
        elif kind == "content_block_stop":
            del self._open[event["index"]]
        elif kind == "message_delta":
            _add_ending(reply, event["delta"], event.get("usage"))

    def end(self, reply: FoldedReply) -> None:
        for call, pieces in self._calls.values():
            call["arguments"] = "".join(pieces) or call["arguments"]
        if self._open and reply.finish != "length":
            reply.breach("a block is never stopped")
        if self._last != "message_stop":
            reply.breach("the events do not run from message_start to message_stop")

    def _start(self, reply: FoldedReply, index: int, block: Any) -> None:
        if index != self._blocks:
            reply.breach("the blocks are not numbered in order")
        self._blocks += 1
        self._open[index] = block["type"]
        _add_block(reply, block)
        if block["type"] == "tool_use":
            self._calls[index] = reply.calls[-1], []

    def _add(self, reply: FoldedReply, index: int, delta: Any) -> None:
        kind = delta["type"]
        if self._open[index] != _BLOCK_OF_DELTA.get(kind):
            # Anthropic's own tools stream their input too, and newer kinds of delta are no fault.
            if kind in _BLOCK_OF_DELTA and self._open[index] in _BLOCK_OF_DELTA.values():
                reply.breach("a delta is not of its block's type")
        elif kind == "input_json_delta":
            self._calls[index][1].append(str(delta["partial_json"]))
        elif kind == "text_delta":
            reply.content += delta["text"]
        elif kind == "thinking_delta":
            reply.reasoning += delta["thinking"]
        else:
            reply.signature = delta["signature"]
