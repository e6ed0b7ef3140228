"""Splits a /v1/completions request with several prompts into one request for each, and merges their replies."""

import json
from collections.abc import Sequence
from typing import Any

from ..api.body import compact

END_OF_STREAM = b"data: [DONE]\n\n"


def prompts_of(body: dict[str, Any]) -> list[Any]:
    prompt = body.get("prompt")
    is_several = isinstance(prompt, list) and prompt and all(isinstance(one, str | list) for one in prompt)
    return list(prompt or ()) if is_several else [prompt]


def request_for(body: dict[str, Any], prompt: Any) -> bytes:
    return compact(body | {"prompt": prompt if isinstance(prompt, str) else [prompt]}).encode()


def renumbered_events(events: bytes, first_index: int) -> bytes:
    """One prompt's stream events, with their choices numbered from `first_index`.

    Upstream never splits an event between messages. Its [DONE] is dropped, since other prompts may still be running.
    """
    chunks = (event.removeprefix(b"data: ") for event in events.removesuffix(END_OF_STREAM).split(b"\n\n") if event)
    return "".join(f"data: {compact(_renumbered(chunk, first_index))}\n\n" for chunk in chunks).encode()


def merged(bodies: Sequence[bytes], choices_each: int) -> bytes:
    replies = [_renumbered(body, number * choices_each) for number, body in enumerate(bodies)]
    whole = replies[0] | {"choices": [choice for reply in replies for choice in reply["choices"]]}
    whole["usage"] = _sum([reply.get("usage") for reply in replies])
    if whole.get("prompt_token_ids"):
        whole["prompt_token_ids"] = [reply["prompt_token_ids"] for reply in replies]
    return compact(whole).encode()


def _renumbered(text: bytes, first_index: int) -> dict[str, Any]:
    reply: dict[str, Any] = json.loads(text)
    for choice in reply.get("choices", ()):
        choice["index"] = first_index + choice.get("index", 0)
    return reply


def _sum(counts: Sequence[Any]) -> Any:
    if isinstance(counts[0], dict):
        return {name: _sum([count[name] for count in counts]) for name in counts[0]}
    return None if None in counts else sum(counts)
