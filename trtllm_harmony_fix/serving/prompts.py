"""A request's prompt as tokens, and the start of the prompt that will follow it."""

import dataclasses
import datetime
import logging
from collections.abc import Sequence
from typing import NamedTuple

from ..api.request import Request
from ..harmony import render
from ..harmony.encoder import fewest_tokens
from ..harmony.events import Kind
from ..harmony.history import Entry, Role
from ..harmony.prompt import prompt_parts
from ..harmony.tokens import END, Vocabulary
from ..turn.engine import PromptTooLong
from .backend import PromptLimit
from .reasoning_memory import Recollection

logger = logging.getLogger(__name__)
_QUICK_TO_ENCODE = 1 << 18  # characters
_SHARE_FOR_THE_REPLY = 16  # remembered reasoning never takes the last sixteenth of the context
_ANY_MESSAGE = Entry(Role.USER, "?")


class Prompt(NamedTuple):
    tokens: list[int]
    length: int  # with the start of the answer that the client may have written
    history: Recollection = Recollection(())


class PromptWriter:
    def __init__(self, vocabulary: Vocabulary | None, effort: str | None) -> None:
        """With no vocabulary, every prompt is empty."""
        self._vocabulary, self._effort = vocabulary, effort

    def write(self, request: Request, history: Recollection, limit: PromptLimit | None) -> Prompt:
        """Reasoning that was put back gives way, rather than make a request fail that would fit as it was sent."""
        if not (limit and history.restored):
            return self._write(request, history, limit)
        room = limit.longest // _SHARE_FOR_THE_REPLY
        room = min(room, request.options.max_tokens or room)
        for shorter in history.with_less_and_less():
            try:
                prompt = self._write(request, shorter, limit)
            except PromptTooLong:
                if not shorter.restored:
                    raise
            else:
                if prompt.length + room <= limit.longest:
                    break
        if left_out := len(history.restored) - len(prompt.history.restored):
            logger.info("The context is nearly full, so the reasoning of %d early calls was not put back.", left_out)
        return prompt

    def next_start(self, request: Request, prompt: Prompt, answer: str) -> list[int]:
        """The conversation's next prompt, up to the first word of the user's message."""
        entries = [*prompt.history.entries, Entry(Role.ASSISTANT, request.options.prefill + answer), _ANY_MESSAGE]
        parts = self._parts(request, entries)
        return self._tokens(parts[: -len((_ANY_MESSAGE.text, END, *render.ASSISTANT))])

    def _write(self, request: Request, history: Recollection, limit: PromptLimit | None) -> Prompt:
        parts = self._parts(request, history.entries)
        prefill = (*render.HEADERS[Kind.ANSWER], request.options.prefill) if request.options.prefill else ()
        if limit:
            _refuse_if_far_too_long([*parts, *prefill], limit)
        tokens = self._tokens(parts)
        return Prompt(tokens, len(tokens) + len(self._tokens(prefill)), history)

    def _parts(self, request: Request, entries: Sequence[Entry]) -> render.Parts:
        conversation = dataclasses.replace(request.conversation, entries=entries)
        return prompt_parts(conversation, self._effort or request.default_effort, datetime.date.today())

    def _tokens(self, parts: render.Parts) -> list[int]:
        return render.tokens(parts, self._vocabulary) if self._vocabulary else []


def _refuse_if_far_too_long(parts: render.Parts, limit: PromptLimit) -> None:
    """Without encoding it. Nearer the limit, the exact count is worth its cost."""
    texts = [part for part in parts if isinstance(part, str)]
    is_huge = sum(map(len, texts)) > max(8 * limit.longest, _QUICK_TO_ENCODE)
    if is_huge and (least := len(parts) - len(texts) + sum(map(fewest_tokens, texts))) > limit.longest:
        raise PromptTooLong(least, limit.tokens, limit.setting, is_estimate=True)
