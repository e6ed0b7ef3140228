"""An engine that plays back recorded attempts, whatever it is asked."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from .engine import Step, Submission


class RecordedEngine:
    speculates = False  # a capture does not record speculation

    def __init__(self, attempts: Sequence[Sequence[Step]]) -> None:
        self.submissions: list[Submission] = []
        self._attempts = attempts

    @property
    def can_resubmit(self) -> bool:
        return len(self.submissions) < len(self._attempts)

    def fits(self, prefix_length: int) -> bool:
        return True

    def submit(self, submission: Submission) -> "_RecordedAttempt":
        self.submissions.append(submission)
        return _RecordedAttempt(self._attempts[len(self.submissions) - 1], submission.max_tokens)


class _RecordedAttempt:
    def __init__(self, steps: Sequence[Step], max_tokens: int | None) -> None:
        self._steps, self._max_tokens = steps, max_tokens

    async def __aiter__(self) -> AsyncIterator[Step]:
        room = self._max_tokens
        for step in self._steps:
            if room is not None:
                if len(step.tokens) > room or (len(step.tokens) == room and not step.finish):
                    step = Step(step.tokens[:room], "length")
                room -= len(step.tokens)
            yield step
            await asyncio.sleep(0)

    def abort(self) -> None:
        """Nothing runs between steps, so there is nothing to stop."""
