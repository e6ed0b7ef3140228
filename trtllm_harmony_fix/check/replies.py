"""Folds a server's reply, streamed or not, into what a client would make of it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .client import Exchange

MAX_TOKEN_COUNT = 10**15


@dataclass
class FoldedReply:
    status: int = 0
    error: str | None = None
    reasoning: str = ""
    signature: str = ""  # the reasoning's signature, which Anthropic's API wants back
    content: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)  # id, name, and arguments as sent, or a free-form `input`
    finish: str | None = None
    breaches: list[str] = field(default_factory=list)  # the rules of the streaming protocol that were broken
    prompt_tokens: int | None = None
    cached_tokens: int | None = None  # prompt tokens that the server took from its cache
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    first_token_seconds: float | None = None
    seconds: float = 0.0
    timings: Any = None  # the server's own timings, under llama.cpp's keys

    def breach(self, rule: str) -> None:
        if rule not in self.breaches:
            self.breaches.append(rule)


# Adds a body or an event to a reply. It returns true if tokens have come that the reply does not show yet.
FoldStep = Callable[[FoldedReply, Any], bool | None]


def read_chat(exchange: Exchange) -> FoldedReply:
    return fold(exchange, _chat_body, _chat_chunk)


def fold(exchange: Exchange, body: FoldStep, event: FoldStep, api: str = "OpenAI") -> FoldedReply:
    reply = FoldedReply(exchange.status, exchange.broken, seconds=exchange.seconds)
    if exchange.status != 200:
        reply.error = reply.error or f"HTTP {exchange.status}: {exchange.text[:500]}"
        return reply
    try:
        if exchange.events is None and not exchange.broken:
            body(reply, json.loads(exchange.text))
        for seconds, data in exchange.events or ():
            has_more = data != "[DONE]" and event(reply, json.loads(data))
            if reply.first_token_seconds is None and (has_more or reply.reasoning or reply.content or reply.calls):
                reply.first_token_seconds = seconds
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        reply.error = f"the reply is not in {api}'s format ({type(error).__name__}: {error})"
    if not (reply.error or reply.finish):
        reply.breach("no finish reason")
    return reply


def field_at(holder: Any, *keys: str) -> Any:
    """The value at this path of keys, or None if the JSON has another shape."""
    for key in keys:
        holder = holder.get(key) if isinstance(holder, dict) else None
    return holder


def token_count(usage: Any, *keys: str) -> int | None:
    count = field_at(usage, *keys)
    if count is not None and not 0 <= float(count) <= MAX_TOKEN_COUNT:
        raise ValueError(f"{keys[-1]} is no count of tokens")
    return None if count is None else int(count)


def read_usage(reply: FoldedReply, usage: Any, prompt: str, output: str) -> None:
    """Copies the token counts into the reply. `prompt` and `output` are the API's names for the two totals."""
    if (output_tokens := token_count(usage, output)) is not None:
        reply.output_tokens, reply.prompt_tokens = output_tokens, token_count(usage, prompt)
        reply.reasoning_tokens = token_count(usage, f"{output}_details", "reasoning_tokens")
        reply.cached_tokens = token_count(usage, f"{prompt}_details", "cached_tokens")


def _chat_body(reply: FoldedReply, body: Any) -> None:
    if body.get("error"):
        reply.error = json.dumps(body["error"])
        return
    choice = body["choices"][0]
    _add_text(reply, choice["message"])
    for call in choice["message"].get("tool_calls") or ():
        kind, text = _call_keys(call)
        reply.calls.append({"id": call.get("id"), "name": call[kind]["name"], text: call[kind][text]})
    reply.finish = choice.get("finish_reason")
    _add_usage_and_timings(reply, body)


def _chat_chunk(reply: FoldedReply, chunk: Any) -> None:
    if chunk.get("error"):
        reply.error = json.dumps(chunk["error"])
        return
    _add_usage_and_timings(reply, chunk)
    for choice in chunk["choices"]:
        if choice.get("index"):
            continue
        delta = choice.get("delta") or {}
        _add_text(reply, delta)
        for part in delta.get("tool_calls") or ():
            _add_call_part(reply, part)
        reply.finish = choice.get("finish_reason") or reply.finish


def _add_usage_and_timings(reply: FoldedReply, holder: Any) -> None:
    read_usage(reply, holder.get("usage"), "prompt_tokens", "completion_tokens")
    reply.timings = holder.get("timings") or reply.timings


def _call_keys(call: Any) -> tuple[str, str]:
    """The key of the object that describes the call, and the key of the arguments or free-form text within it."""
    return ("custom", "input") if call.get("custom") else ("function", "arguments")


def _add_text(reply: FoldedReply, message: Any) -> None:
    reply.reasoning += message.get("reasoning_content") or message.get("reasoning") or ""
    reply.content += message.get("content") or ""


def _add_call_part(reply: FoldedReply, part: Any) -> None:
    kind, text = _call_keys(part)
    index, function = part.get("index"), part.get(kind) or {}
    if type(index) is not int:
        reply.breach("a call's delta has no integer index")
        index = 0
    call = next((call for call in reply.calls if call["index"] == index), None)
    if call is None:
        reply.calls.append(call := {"index": index, "id": part.get("id"), "name": ""})
    elif part.get("id") or (function.get("name") and call["name"]):
        reply.breach("a call's id or name is repeated")
    call["name"] = call["name"] or function.get("name") or ""
    call[text] = call.get(text, "") + (function.get(text) or "")
