"""Folds a reply of /v1/responses into what a client would make of it."""

import json
from typing import Any

from .client import Exchange
from .replies import FoldedReply, fold, read_usage

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_DELTAS = {
    "response.output_text.delta": "content",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
}


def read_responses(exchange: Exchange) -> FoldedReply:
    return fold(exchange, _body, _ResponsesEvents().read)


def _body(reply: FoldedReply, body: Any) -> None:
    if body.get("error") or body.get("status") == "failed":
        reply.error = json.dumps(body.get("error") or "the response failed")
        return
    reply.reasoning, reply.content, reply.calls = "", "", []
    for item in body["output"]:
        text = "".join(part.get("text") or "" for part in item.get("content") or item.get("summary") or ())
        if item["type"] == "reasoning":
            reply.reasoning += text
        elif item["type"] == "message":
            reply.content += text
        elif "call_id" in item:
            reply.calls.append(_call(item))
    reply.finish = "length" if body["status"] == "incomplete" else "tool_calls" if reply.calls else "stop"
    read_usage(reply, body.get("usage"), "input_tokens", "output_tokens")


def _call(item: Any) -> dict[str, Any]:
    text = {"arguments": item["arguments"]} if item["type"] == "function_call" else {"input": item.get("input")}
    return {"id": item["call_id"], "name": item.get("name", item["type"]), **text}


class _ResponsesEvents:
    def __init__(self) -> None:
        self._pieces: dict[Any, list[str]] = {}  # the deltas of each call's arguments, by its output index

    def read(self, reply: FoldedReply, event: Any) -> bool:
        kind = event.get("type")
        if kind == "error" or event.get("error"):
            reply.error = json.dumps(event.get("error") or event)
        elif kind in _DELTAS:
            setattr(reply, _DELTAS[kind], getattr(reply, _DELTAS[kind]) + event["delta"])
        elif kind == "response.function_call_arguments.delta":
            self._pieces.setdefault(event.get("output_index"), []).append(event["delta"])
        elif kind == "response.output_item.done" and "call_id" in event["item"]:
            reply.calls.append(call := _call(event["item"]))
            pieces = self._pieces.pop(event.get("output_index"), None)
            if pieces and "".join(pieces) != call.get("arguments"):
                reply.breach("the deltas of a call do not add up to its arguments")
        elif kind in _LAST_EVENTS:
            self._end(reply, event["response"])
        return bool(self._pieces)

    def _end(self, reply: FoldedReply, response: Any) -> None:
        streamed_content, streamed_calls = reply.content, len(reply.calls)
        _body(reply, response)
        if reply.finish != "length":  # a call that the token limit cuts short is rightly left unfinished
            if streamed_calls < len(reply.calls):
                reply.breach("a call appears only in the last event, where clients do not look")
            if self._pieces:
                reply.breach("a call's arguments began, but the call was never finished")
        if streamed_content.strip() != reply.content.strip():
            reply.breach("the text's deltas do not add up to the text")
