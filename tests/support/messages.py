"""Talks to /v1/messages, and holds every reply to the `anthropic` package's own types."""

import json
import re

from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from support.harmony import TOOLS

EVENT = TypeAdapter(RawMessageStreamEvent)
ANTHROPIC_TOOLS = [
    {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
    for function in (tool["function"] for tool in TOOLS)
]
_LETTERS = {
    **{"message_start": "<", "message_delta": "=", "message_stop": ">", "error": "!", "ping": "."},
    **{"thinking": "T", "thinking_delta": "t", "signature_delta": "s", "text": "X", "text_delta": "x"},
    **{"tool_use": "U", "input_json_delta": "u", "content_block_stop": ")"},
}
_ORDER = re.compile(r"<(Tt*s\)|Xx+\)|Uu+\))*(=>|(Tt*|Xx+|Uu*)?!)")


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def post(server, messages, path="", **fields):
    messages = [user(messages)] if isinstance(messages, str) else messages
    body = {"model": "claude-any", "max_tokens": 2000, "messages": messages, **fields}
    return server.http.post(f"/v1/messages{path}", json=body)


def ask(server, messages, **fields):
    """The message, or `{"error": ...}`. A stream is checked, and folded into the same."""
    reply = post(server, messages, **fields)
    if reply.status_code != 200:
        ErrorResponse.model_validate(reply.json())
        return reply.json() | {"status": reply.status_code}
    if fields.get("stream"):
        return folded(checked_events(reply.text))
    Message.model_validate(reply.json(), strict=True)
    return reply.json()


def checked_events(text):
    frames = [frame.split("\n") for frame in text.split("\n\n")[:-1]]
    events, order = [json.loads(data.removeprefix("data: ")) for _, data in frames], ""
    for (name, _), event in zip(frames, events, strict=True):
        assert name == f"event: {event['type']}"
        if event["type"] == "error":
            ErrorResponse.model_validate(event)
        elif event["type"] != "ping":
            EVENT.validate_python(event, strict=True)
        assert event.get("index") in (None, order.count(")"))
        order += _LETTERS[(event.get("content_block") or event.get("delta") or {}).get("type", event["type"])]
    assert order[0] == "<" and _ORDER.fullmatch(order.replace(".", "")), order
    return events


def folded(events):
    """A call's `input` stays text if it is not whole."""
    message = events[0]["message"]
    assert (message["content"], message["stop_reason"]) == ([], None)
    for event in events:
        if event["type"] == "content_block_start":
            message["content"].append(block := dict(event["content_block"]))
            assert block.get("input", {}) == {}
        elif event["type"] == "content_block_delta":
            (key,) = event["delta"].keys() - {"type"}
            block[key] = block.get(key, "") + event["delta"][key]
        elif event["type"] == "message_delta":
            message |= event["delta"] | {"usage": message["usage"] | event["usage"]}
        elif event["type"] == "error":
            message |= event
    for block in message["content"]:
        if (text := block.pop("partial_json", None)) is not None:
            is_cut = block is message["content"][-1] and message["stop_reason"] != "tool_use"
            block["input"] = text if is_cut else json.loads(text)
    return message


def outline(message):
    return [
        (block["name"], block["input"]) if block["type"] == "tool_use" else (block["type"], block[block["type"]])
        for block in message["content"]
    ]
