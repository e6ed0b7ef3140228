"""The limits on /v1/completions, which upstream answers.

Without them, upstream would build an error for every bad item of a huge body, and encode text of any length.
"""

import re
from collections.abc import Callable, Sized
from typing import Any

from ..api.body import Array, BodyPart, parse_object, validated
from ..api.errors import BadRequest
from ..api.limits import MAX_PROMPTS, too_large
from ..harmony.tokens import MARKERS
from ..turn.engine import PromptTooLong
from .backend import PromptLimit
from .prompts import FULL_CONTEXT, refuse_too_much_text

COMPLETIONS = "/v1/completions"
_SMALL_BODY = 16 << 10  # bytes; a body up to this size is left for upstream to judge
_MARKER = re.compile("|".join(map(re.escape, MARKERS.values())))
Encode = Callable[[str], Sized]


class _CompletionBody(BodyPart):
    prompt: Any = ""


class _Lengths(BodyPart):
    prompt: Array[int] | Array[Array[int]] | str | Array[str]
    max_tokens: int | None = None
    truncate_prompt_tokens: int | None = None


def check_limits(raw: bytes) -> None:
    if len(raw) <= _SMALL_BODY:
        return
    given = validated(_CompletionBody, parse_object(raw)).prompt
    prompts = given if isinstance(given, list) and not _is_tokens(given) else [given]
    if len(prompts) > MAX_PROMPTS:
        raise too_large("prompt", f"holds more than {MAX_PROMPTS} prompts.")
    for prompt in prompts:
        if isinstance(prompt, str):
            refuse_too_much_text([prompt], FULL_CONTEXT)
        elif not _is_tokens(prompt):
            raise BadRequest("prompt", "must be text, token ids, or an array of either.")


def max_tokens_within(cache: PromptLimit, body: dict[str, Any], encode: Encode) -> int:
    """The request's `max_tokens`, lowered so that the prompt and the reply fit the usable part of the KV cache.

    Upstream would allow the whole cache. If part of the cache is reserved, such a request waits for ever, and so do all
    requests behind it.
    """
    asked = validated(_Lengths, body)

    def length(prompt: Any) -> int:
        if not isinstance(prompt, str):
            return len(prompt)
        texts = _MARKER.split(prompt)  # on this route a marker is one token
        tokens = sum(len(encode(text)) for text in texts) + len(texts) - 1
        return min(tokens, asked.truncate_prompt_tokens or tokens)

    is_one = isinstance(asked.prompt, str) or _is_tokens(asked.prompt)
    if (longest := length(asked.prompt) if is_one else max(map(length, asked.prompt))) > cache.longest:
        raise PromptTooLong(longest, cache.tokens, cache.setting)
    room = cache.tokens - longest
    return room if asked.max_tokens is None else min(asked.max_tokens, room)


def _is_tokens(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(isinstance(token, int) for token in prompt)
