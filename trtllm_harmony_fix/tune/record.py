"""The saved record of all that a tuning has measured so far. See docs/checking.md."""

from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt

from ..base.stored import StoredFile
from ..check.results import CheckResults, Seconds


class Round(BaseModel):
    """The measurements from sending the workload once."""

    seconds: Seconds
    results: CheckResults
    draft_steps: NonNegativeInt = 0  # the engine's steps that verified drafts
    accepted: dict[int, NonNegativeInt] = {}  # by position in the step, from 1


class Trial(BaseModel):
    """One configuration of the server, and the rounds measured on it."""

    draft_length: NonNegativeInt
    unrepaired: bool = False
    failure: str | None = None  # why the trial could not be measured
    start_seconds: Seconds | None = None
    rounds: list[Round] = []

    @property
    def label(self) -> str:
        if not self.draft_length:
            return "no speculation"
        return f"length {self.draft_length}, unrepaired" if self.unrepaired else f"length {self.draft_length}"

    @property
    def file_stem(self) -> str:
        return f"length-{self.draft_length}-unrepaired" if self.unrepaired else f"length-{self.draft_length}"

    def results(self) -> CheckResults:
        """The trial's rounds merged into one check result, which `compare` can show."""
        parts = [one.results for one in self.rounds]
        counted = [part.repairs for part in parts if part.repairs]
        repairs = {name: sum(counts[name] for counts in counted) for name in ("recovered", "resumed")}
        replies = [reply for part in parts for reply in part.replies]
        return parts[0].model_copy(update={"replies": replies, "repairs": repairs if counted else None})


class Tuning(StoredFile):
    KIND = "what `trtllm-harmony tune` saves"
    FORMAT = "trtllm-harmony-tune"
    VERSION = 1

    conditions: dict[str, Any]  # only rounds that share all of these can be compared
    machine: dict[str, Any]
    kernel_check: dict[str, Any]
    trials: list[Trial] = Field(default=[])

    def trial(self, draft_length: int, *, unrepaired: bool = False) -> Trial:
        """The saved trial with these settings. If there is none, a new one is added."""
        for trial in self.trials:
            if (trial.draft_length, trial.unrepaired) == (draft_length, unrepaired):
                return trial
        self.trials.append(trial := Trial(draft_length=draft_length, unrepaired=unrepaired))
        self.trials.sort(key=lambda one: (one.unrepaired, one.draft_length))
        return trial
