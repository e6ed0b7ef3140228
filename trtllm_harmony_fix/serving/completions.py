"""The limits on /v1/completions, which upstream answers. It builds an error for each bad item, and encodes any text."""

from typing import Annotated, Any

from pydantic import Field

from ..api.body import Array, BodyPart, parse_object, validated
from ..api.errors import BadRequest
from ..api.fields import StopStrings
from ..api.limits import MAX_PROMPTS, MAX_STOPS, too_large
from .prompts import FULL_CONTEXT, refuse_too_much_text

COMPLETIONS = "/v1/completions"
_HARMLESS = 16 << 10  # bytes; upstream's own errors stay for a body of this size


class _CompletionBody(BodyPart):
    prompt: Any = ""
    stop: StopStrings | None = None
    stop_token_ids: Annotated[Array[Any], Field(max_length=MAX_STOPS)] | None = None


def check_limits(raw: bytes) -> None:
    if len(raw) <= _HARMLESS:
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


def _is_tokens(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(isinstance(token, int) for token in prompt)
