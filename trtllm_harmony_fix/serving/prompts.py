"""A request's prompt as tokens, and the start of the prompt that will follow it."""

import dataclasses
import datetime
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..api.limits import too_large
from ..api.request import Request
from ..harmony import render
from ..harmony.encoder import MAX_TOKEN_BYTES, fewest_tokens, size_in_bytes
from ..harmony.events import Kind
from ..harmony.history import Entry, Role
from ..harmony.prompt import prompt_parts
from ..harmony.schema_refs import TooMuchWork
from ..harmony.tokens import END, Vocabulary
from ..turn.engine import PromptTooLong
from .backend import PromptLimit
from .reasoning_memory import Recollection

logger = logging.getLogger(__name__)
_QUICK_TO_ENCODE = 1 << 18  # characters
_BYTES_A_TOKEN = 16  # the most that a long prompt may average; English has 4, and Hindi 10
_TOKENS_A_MESSAGE = 5  # at the least
FULL_CONTEXT = PromptLimit(131_072, "max_seq_len", 131_071)  # the model's own
_CHARACTERS_EXAMINED = 4 << 20  # for the estimate of a prompt that is too long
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

    def count(self, request: Request, history: Recollection, limit: PromptLimit | None) -> Prompt:
        """It may be longer than the context, as far as the limit on text allows."""
        return self._write(request, history, limit, only_counts=True)

    def next_start(self, request: Request, prompt: Prompt, answer: str) -> list[int]:
        """The conversation's next prompt, up to the first word of the user's message."""
        entries = [*prompt.history.entries, Entry(Role.ASSISTANT, request.options.prefill + answer), _ANY_MESSAGE]
        parts = self._parts(request, entries)
        return self._tokens(parts[: -len((_ANY_MESSAGE.text, END, *render.ASSISTANT))])

    def _write(
        self, request: Request, history: Recollection, limit: PromptLimit | None, *, only_counts: bool = False
    ) -> Prompt:
        parts = self._parts(request, history.entries)
        prefill = (*render.HEADERS[Kind.ANSWER], request.options.prefill) if request.options.prefill else ()
        texts = [part for part in (*parts, *prefill) if isinstance(part, str)]
        framing = len(parts) + len(prefill) - len(texts)
        refuse_too_much_text(texts, limit or FULL_CONTEXT)
        if limit and not only_counts:
            _refuse_if_far_too_long(texts, framing, limit)
        tokens = self._tokens(parts)
        return Prompt(tokens, len(tokens) + len(self._tokens(prefill)), history)

    def _parts(self, request: Request, entries: Sequence[Entry]) -> render.Parts:
        conversation = dataclasses.replace(request.conversation, entries=entries)
        try:
            return prompt_parts(conversation, self._effort or request.default_effort, datetime.date.today())
        except TooMuchWork:
            raise too_large("tools", "would be far longer than the context when shown to the model.") from None

    def _tokens(self, parts: render.Parts) -> list[int]:
        return render.tokens(parts, self._vocabulary) if self._vocabulary else []


def refuse_huge_history(entries: Sequence[Entry], limit: PromptLimit | None) -> None:
    """Before any other work on it. Reasoning does not count yet, since most of it may be left out."""
    limit = limit or FULL_CONTEXT
    texts = [entry.text for entry in entries if entry.text and entry.role is not Role.REASONING]
    refuse_too_much_text(texts, limit)
    if (least := _TOKENS_A_MESSAGE * len(texts)) > max(limit.tokens, FULL_CONTEXT.tokens):
        raise PromptTooLong(least, limit.tokens, limit.setting, is_estimate=True)


def refuse_too_much_text(texts: Sequence[str], limit: PromptLimit) -> None:
    """Long runs of one character make few tokens, but are the slowest text to encode."""
    most = _BYTES_A_TOKEN * max(limit.tokens, FULL_CONTEXT.tokens)
    size = sum(map(len, texts))
    if most // 4 < size <= most:
        size = sum(map(size_in_bytes, texts))
    if size > most:
        least = max(math.ceil(size / _BYTES_A_TOKEN), _fewest_tokens(texts))
        raise PromptTooLong(least, limit.tokens, limit.setting, is_estimate=True)


def _refuse_if_far_too_long(texts: Sequence[str], framing: int, limit: PromptLimit) -> None:
    """Without encoding it. Nearer the limit, the exact count is worth its cost."""
    is_huge = framing > limit.longest or sum(map(len, texts)) > max(8 * limit.longest, _QUICK_TO_ENCODE)
    if is_huge and (least := framing + _fewest_tokens(texts)) > limit.longest:
        raise PromptTooLong(least, limit.tokens, limit.setting, is_estimate=True)


def _fewest_tokens(texts: Sequence[str]) -> int:
    """One text may stand in the prompt many times, so only its start is examined."""
    examined, left = [], _CHARACTERS_EXAMINED
    for text in texts:
        examined.append(text[:left])
        left -= len(examined[-1])
    return fewest_tokens("\0".join(examined)) - len(examined) // MAX_TOKEN_BYTES
