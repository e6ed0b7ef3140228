"""One engine request's part in a script. The rig's layers and the stand-in's engine both follow it."""

import itertools
import random

from cpu_rig import model

RETURN = 200002
SPOILT_CACHE = "<|channel|>final<|message|>The cache does not hold my prompt.<|return|>"


class Play:
    draft_length = 0  # of this process's engine
    _chance = random.Random(0)

    @classmethod
    def begin(cls, draft_length: int) -> None:
        cls.draft_length, cls._chance = draft_length, random.Random(draft_length)

    def __init__(self, prompt: list[int], *, only_reads: bool):
        text = model.decode(prompt)
        self.script, self.prefix, self.tokens = model.plan_nothing(text) if only_reads else model.plan(text)
        script = self.script
        if not self.prefix and (damaged := script.get("damaged", {}).get(str(self.draft_length))):
            self.tokens = model.encode(damaged)
        self.step_seconds = script.get("step_seconds", 0) + script.get("draft_seconds", 0) * self.draft_length
        if "noise" in script:
            self.step_seconds *= 1 + script["noise"] * self._chance.uniform(-1, 1)
        self.prefill_steps_left = script.get("prefill_steps", 0)
        self.steps = self.spoilt_tokens = 0
        self._prompt_length = len(prompt)

    def token_at(self, position: int) -> int:
        index = position - self._prompt_length
        return self.tokens[index] if 0 <= index < len(self.tokens) else RETURN

    def right_drafts(self) -> int:
        """How many of the drafts that follow this step will be accepted."""
        counts = self.script.get("accepted", [5, 2, 4])
        return counts[(self.steps - 1) % len(counts)]

    def compare_cache(self, held: list[int], prompt: list[int]) -> None:
        """A model that reads wrong keys and values says something else."""
        if held != prompt:
            self.spoilt_tokens = sum(one != other for one, other in itertools.zip_longest(held, prompt))
            self.tokens = model.encode(SPOILT_CACHE)
