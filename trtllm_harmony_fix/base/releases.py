"""Which release of TensorRT-LLM brought each change, through 1.4.

The version number decides, and upstream's Python source is never searched. Only 1.3.0rc3 could be run. The other
numbers come from the dates of upstream's merges, and where a date could mean several releases, the table has the last
of them.
"""

import enum
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

_PULL = "https://github.com/NVIDIA/TensorRT-LLM/pull"


class Change(enum.Enum):
    """A change in TensorRT-LLM: the first release that is taken to have it, its meaning, and the evidence."""

    MAY_RUN_TRTLLM_MOE = "1.3.0rc4", "The MoE backend TRTLLM may run on a Spark.", "1.3.0rc3 refuses it"
    SOUND_SAMPLING_WITH_DRAFTS = "1.3.0rc13", "Speculation samples soundly, if told to.", "Source of spring 2026"
    # This row has the earlier of its two possible releases, so that kernel-check leaves no path out.
    SEVERAL_THREAD_BLOCKS = "1.3.0rc19", "The kernel can run on several thread blocks.", f"{_PULL}/15312"
    ALWAYS_SAMPLES_WITH_DRAFTS = "1.3.0rc20", "Speculation samples without being told to.", f"{_PULL}/14745"
    SALTS_IN_CACHE_V2 = "1.3.0rc20", "KV cache manager V2 keeps the keys' prompts apart.", f"{_PULL}/13793"
    FIXED_KERNEL = "1.3.0rc21", "The attention kernel has neither defect.", f"{_PULL}/15739"
    BUDGETS_DRAFTS = "1.3.0rc24", "The scheduler counts every request's drafts.", f"{_PULL}/16101"
    PENALTIES = "1.3.0rc24", "Penalties work without speculation.", f"{_PULL}/16485"
    MIN_P = "1.3.0rc24", "`min_p` works without speculation.", f"{_PULL}/16590"
    SEED = "1.3.0rc26", "`seed` works without speculation.", f"{_PULL}/17172"
    SEED_WITH_DRAFTS = "1.3.0rc26", "`seed` works with speculation.", f"{_PULL}/17599"
    MIN_TOKENS = "1.3.0rc29", "`min_tokens` does not count the prompt.", "Source of late 2026"
    LOGIT_BIAS = "1.3.0rc29", "`logit_bias` does not stop the engine.", f"{_PULL}/13518, and source of late 2026"

    def __init__(self, since: str, meaning: str, source: str) -> None:
        self.since, self.meaning, self.source = since, meaning, source


@dataclass(frozen=True)
class Release:
    version: str | None

    @property
    def is_known(self) -> bool:
        return self._number is not None

    def has(self, change: Change) -> bool:
        """A release newer than the table has every change, and one with no readable version has none."""
        return self._number is not None and self._number >= Version(change.since)

    @property
    def _number(self) -> Version | None:
        try:
            return Version(self.version or "")
        except InvalidVersion:
            return None

    def __str__(self) -> str:
        return f"TensorRT-LLM {self.version or '(version unknown)'}"
