"""Folds a reply of /v1/responses into what a client would make of it."""

import json
from typing import Any

from .client import Exchange
from .replies import Received, fold, read_usage

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_DELTAS = {"response.output_text.delta": "content", "response.reasoning_text.delta": "reasoning"}


def read_responses(exchange: Exchange) -> Received:
    return fold(exchange, _body, _event)


def _body(reply: Received, body: Any) -> None:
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
    read_usage(reply, body.get("usage"), "output_tokens")


def _call(item: Any) -> dict[str, Any]:
    arguments = item["arguments"] if item["type"] == "function_call" else json.dumps({"input": item.get("input")})
    return {"id": item["call_id"], "name": item.get("name", item["type"]), "arguments": arguments}


def _event(reply: Received, event: Any) -> None:
    kind = event.get("type")
    if kind == "error" or event.get("error"):
        reply.error = json.dumps(event.get("error") or event)
    elif kind in _DELTAS:
        setattr(reply, _DELTAS[kind], getattr(reply, _DELTAS[kind]) + event["delta"])
    elif kind == "response.output_item.done" and "call_id" in event["item"]:
        reply.calls.append(_call(event["item"]))
    elif kind in _LAST_EVENTS:
        streamed_content, streamed_calls = reply.content, len(reply.calls)
        _body(reply, event["response"])
        if streamed_calls < len(reply.calls):
            reply.breaches.append("a call appears only in the last event, where clients do not look")
        if streamed_content.strip() != reply.content.strip():
            reply.breaches.append("the text's deltas do not add up to the text")
