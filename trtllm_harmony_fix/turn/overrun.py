"""`ignore_eos`: the engine goes on past the model's stop token, to `max_tokens`. Fixed-length benchmarks ask for it."""

import codecs
from collections.abc import AsyncIterator

from ..harmony.tokens import STOP_TOKENS, Vocabulary, is_ordinary
from .engine import Attempt, Step


class Overrun:
    """Wraps an `ignore_eos` attempt so that its steps end at the first stop token. `rest` yields what follows."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._steps = attempt, aiter(attempt)
        self._after_stop: Step | None = None

    def abort(self) -> None:
        self._attempt.abort()

    async def __aiter__(self) -> AsyncIterator[Step]:
        async for step in self._steps:
            if STOP_TOKENS.isdisjoint(step.tokens):
                yield step
                continue
            end = 1 + next(index for index, token in enumerate(step.tokens) if token in STOP_TOKENS)
            self._after_stop = Step(step.tokens[end:], step.finish)
            yield Step(step.tokens[:end], "stop")
            return

    async def rest(self, vocabulary: Vocabulary) -> AsyncIterator[tuple[str, int]]:
        """Yield the text and the token count of each step after the stop token. The text is not parsed as Harmony."""
        step, decode = self._after_stop, codecs.getincrementaldecoder("utf-8")("replace").decode
        while step:
            parts = (vocabulary.bytes_of(t) if is_ordinary(t) else vocabulary.spell(t).encode() for t in step.tokens)
            yield decode(b"".join(parts), bool(step.finish)), len(step.tokens)
            step = None if step.finish else await anext(self._steps)
