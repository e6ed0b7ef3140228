"""A request's prompt as tokens, and the start of the prompt that will follow it."""

import dataclasses
import datetime
import itertools
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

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
from .reasoning_memory import RestoredHistory
from .reasoning_room import calls_to_strip

logger = logging.getLogger(__name__)
T = TypeVar("T")
_QUICK_TO_ENCODE = 1 << 18  # characters
_BYTES_A_TOKEN = 16  # the most bytes per token that a long prompt may average; English has 4, and Hindi 10
_TOKENS_A_MESSAGE = 5  # the fewest tokens that a message takes
FULL_CONTEXT = PromptLimit(131_072, "max_seq_len", 131_071)  # gpt-oss's own context length
_CHARACTERS_EXAMINED = 4 << 20  # for the estimate of a prompt that is too long
_MOST_RESTORED = 1 << 20  # characters; more than a context holds, and a bound on the time to encode them
_ANY_MESSAGE = Entry(Role.USER, "?")


class Prompt(NamedTuple):
    tokens: list[int]
    length: int  # in tokens, with any start of the answer that the client wrote
    history: RestoredHistory = RestoredHistory(())


class PromptWriter:
    def __init__(self, vocabulary: Vocabulary | None, effort: str | None) -> None:
        """With no vocabulary, every prompt is empty."""
        self._vocabulary, self._effort = vocabulary, effort

    def write(self, request: Request, history: RestoredHistory, limit: PromptLimit | None) -> Prompt:
        prompt = self._write(request, history, limit)
        if left_out := len(history.restored) - len(prompt.history.restored):
            logger.info("The context is nearly full, so the reasoning of %d early calls was not put back.", left_out)
        return prompt

    def count(self, request: Request, history: RestoredHistory, limit: PromptLimit | None) -> Prompt:
        """The prompt that would be served, for counting tokens.

        It may exceed the context, but not the limit on text.
        """
        return self._write(request, history, limit, only_counts=True)

    def next_start(self, request: Request, prompt: Prompt, answer: str) -> list[int]:
        """The conversation's next prompt, up to the first word of the user's message."""
        entries = [*prompt.history.entries, Entry(Role.ASSISTANT, request.options.prefill + answer), _ANY_MESSAGE]
        parts = self._parts(request, entries)
        return self._tokens(parts[: -len((_ANY_MESSAGE.text, END, *render.ASSISTANT))])

    def _write(
        self, request: Request, history: RestoredHistory, limit: PromptLimit | None, *, only_counts: bool = False
    ) -> Prompt:
        """Renders the prompt.

        Restored reasoning is left out again, oldest first, if the context has no room for it. A request that fits as
        the client sent it must not fail because of what we added.
        """
        history = history.within(_MOST_RESTORED)
        parts = self._parts(request, history.entries)
        prefill = (*render.HEADERS[Kind.ANSWER], request.options.prefill) if request.options.prefill else ()
        restored = _places_of_restored(parts, history)
        sent = [*_without(parts, restored), *prefill]
        texts = [part for part in sent if isinstance(part, str)]
        refuse_too_much_text(texts, limit or FULL_CONTEXT)
        if limit and not only_counts:
            _refuse_if_far_too_long(texts, len(sent) - len(texts), limit)
        prefilled = len(self._tokens(prefill))
        if not (limit and restored):
            return Prompt(tokens := self._tokens(parts), len(tokens) + prefilled, history)
        encoded = [self._tokens([part]) for part in parts]
        stripped = _calls_to_strip([len(part) for part in encoded], restored, prefilled, limit)
        tokens = list(itertools.chain.from_iterable(_without(encoded, restored[:stripped])))
        return Prompt(tokens, len(tokens) + prefilled, history.without_oldest(stripped))

    def _parts(self, request: Request, entries: Sequence[Entry]) -> render.Parts:
        conversation = dataclasses.replace(request.conversation, entries=entries)
        try:
            return prompt_parts(conversation, self._effort or request.default_effort, datetime.date.today())
        except TooMuchWork:
            raise too_large("tools", "would be far longer than the context when shown to the model.") from None

    def _tokens(self, parts: render.Parts) -> list[int]:
        return render.tokens(parts, self._vocabulary) if self._vocabulary else []


def _places_of_restored(parts: render.Parts, history: RestoredHistory) -> list[list[int]]:
    """For each call, the indexes of the parts that show its restored reasoning."""
    if not history.restored:
        return []
    reasoning = [i for i, entry in enumerate(history.entries) if entry.role is Role.REASONING and entry.text]
    # A prompt may omit early reasoning, so the entries are matched to the rendered messages from the end.
    shown = dict(zip(reversed(reasoning), reversed(render.reasoning_messages(parts)), strict=False))
    return [places for call in history.restored if (places := [place for i in call for place in shown.get(i, ())])]


def _without(parts: Sequence[T], places: Sequence[Sequence[int]]) -> Sequence[T]:
    gone = set(itertools.chain.from_iterable(places))
    return [part for index, part in enumerate(parts) if index not in gone] if gone else parts


def _calls_to_strip(sizes: Sequence[int], restored: Sequence[Sequence[int]], prefilled: int, limit: PromptLimit) -> int:
    """How many of the earliest calls lose their restored reasoning.

    `sizes` holds the tokens of each part. The prompt of each earlier step in the tool loop ended just after the
    `<|start|>assistant` of the next reasoning.
    """
    before = [0, *itertools.accumulate(sizes)]
    lengths = [*(before[places[len(render.ASSISTANT)]] for places in restored[1:]), before[-1] + prefilled]
    return calls_to_strip([sum(sizes[place] for place in places) for places in restored], lengths, limit.longest)


def refuse_huge_history(entries: Sequence[Entry], limit: PromptLimit | None) -> None:
    """Refuses a history that is far too long, before any other work is spent on it.

    Reasoning is not counted here, since most of it may be left out of the prompt.
    """
    limit = limit or FULL_CONTEXT
    texts = [entry.text for entry in entries if entry.text and entry.role is not Role.REASONING]
    refuse_too_much_text(texts, limit)
    if (least := _TOKENS_A_MESSAGE * len(texts)) > max(limit.tokens, FULL_CONTEXT.tokens):
        raise PromptTooLong(least, limit.tokens, limit.setting, is_estimate=True)


def refuse_too_much_text(texts: Sequence[str], limit: PromptLimit) -> None:
    """Refuses text by its size in bytes.

    A limit on tokens is not enough: long runs of one character make few tokens, but are the slowest text to encode.
    """
    most = _BYTES_A_TOKEN * max(limit.tokens, FULL_CONTEXT.tokens)
    size = sum(map(len, texts))
    if most // 4 < size <= most:
        size = sum(map(size_in_bytes, texts))
    if size > most:
        least = max(math.ceil(size / _BYTES_A_TOKEN), _fewest_tokens(texts))
        raise PromptTooLong(least, limit.tokens, limit.setting, is_estimate=True)


def _refuse_if_far_too_long(texts: Sequence[str], framing: int, limit: PromptLimit) -> None:
    """Refuses a prompt that is far over the limit, without encoding it.

    Nearer the limit, the exact count is worth its cost.
    """
    is_huge = framing > limit.longest or sum(map(len, texts)) > max(8 * limit.longest, _QUICK_TO_ENCODE)
    if is_huge and (least := framing + _fewest_tokens(texts)) > limit.longest:
        raise PromptTooLong(least, limit.tokens, limit.setting, is_estimate=True)


def _fewest_tokens(texts: Sequence[str]) -> int:
    """A lower bound on the tokens of these texts.

    Only the first _CHARACTERS_EXAMINED characters are examined, because one long text may stand in the prompt many
    times.
    """
    examined, left = [], _CHARACTERS_EXAMINED
    for text in texts:
        examined.append(text[:left])
        left -= len(examined[-1])
    return fewest_tokens("\0".join(examined)) - len(examined) // MAX_TOKEN_BYTES
