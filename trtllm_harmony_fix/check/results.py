"""The results of a check, as they are saved and summed up. See docs/reference.md."""

import collections
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, Field

from ..base.stored import StoredFile
from .classify import CLEAN, FAULTS, UNSUPPORTED
from .replies import MAX_TOKEN_COUNT

_Z = 1.96


def _known_class(name: str) -> str:
    if name not in (CLEAN, UNSUPPORTED, *FAULTS):
        raise ValueError(f"there is no class {name!r}")
    return name


Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
TokenCount = Annotated[int, Field(ge=0, le=MAX_TOKEN_COUNT)]


class JudgedReply(BaseModel, extra="allow", populate_by_name=True):
    """What was asked, and the reply's class. The other fields of the FoldedReply are kept as they came."""

    scenario: str = Field(validation_alias="probe", serialization_alias="probe")
    api: str
    stream: bool
    turn: int = 1
    offers_tools: bool = False
    reply_class: Annotated[str, AfterValidator(_known_class)] = Field(
        validation_alias="class", serialization_alias="class"
    )
    detail: str
    timed_out: bool = False
    prompt_tokens: TokenCount | None = None
    cached_tokens: TokenCount | None = None
    output_tokens: TokenCount | None
    first_token_seconds: Seconds | None
    seconds: Seconds | None

    @property
    def route(self) -> str:
        return f"{self.api}, streamed" if self.stream else self.api


class Timing(NamedTuple):
    reading_seconds: float
    tokens_read: int | None
    writing_seconds: float
    tokens_written: int


class CheckResults(StoredFile):
    KIND = "a result of `trtllm-harmony check --out`"
    FORMAT = "trtllm-harmony-check"
    VERSION = 1

    url: str
    model: str
    started: str
    concurrency: int
    stopped_early: str | None = None  # the reason, if the check did not finish
    repairs: dict[str, int] | None = None  # how many turns our server recovered or resumed during the check
    greedy: dict[str, list[int]] = Field(default={})
    replies: list[JudgedReply]
    options: dict[str, Any] | None = None  # the server's flags and options, less secrets, if it ran on this machine
    server: dict[str, Any] | None = None  # what our own server's status says of its engine
    speculation_off: bool = False  # every request said `"speculation": false`
    baseline: "CheckResults | None" = None  # the same check of the same server, with speculation off

    def runs(self, label: str = "") -> dict[str, "CheckResults"]:
        """The runs to compare, by label. A baseline comes first, because the other runs are compared with the first."""
        if not self.baseline:
            return {label: self}
        off, on = (f"{label}, {side}" if label else f"speculation {side}" for side in ("off", "on"))
        return {off: self.baseline, on: self.model_copy(update={"baseline": None})}

    @property
    def failure(self) -> str | None:
        """Why the check failed, or None if it passed."""
        summary = summarise(self.replies)
        if summary["faults"]:
            return f"{summary['faults']} of {summary['judged']} replies have a fault"
        if not summary["judged"]:
            return "no reply could be judged"
        with_tools = [row for row in self.replies if row.offers_tools]
        if with_tools and all(row.reply_class == UNSUPPORTED for row in with_tools):
            return "the server refused every request with tools"
        if self.baseline and self.baseline.failure and not self.stopped_early:
            return f"with speculation off, {self.baseline.failure}"
        return self.stopped_early

    def to_json(self) -> dict[str, Any]:
        verdict = {"passed": self.failure is None, "summary": summarise(self.replies)}
        return super().to_json() | verdict | {"baseline": self.baseline and self.baseline.to_json()}


def summarise(rows: Sequence[JudgedReply]) -> dict[str, Any]:
    """The counts and speeds of these replies. Rates leave out refused requests, and speeds leave out errors too."""
    classes = collections.Counter(row.reply_class for row in rows)
    judged = len(rows) - classes[UNSUPPORTED]
    arrived = [row for row in rows if row.reply_class not in (UNSUPPORTED, "error")]
    return {
        "judged": judged,
        "faults": judged - classes[CLEAN],
        "classes": dict(classes),
        "fault_rate_interval": wilson(judged - classes[CLEAN], judged),
        "first_token_seconds": _median(row.first_token_seconds for row in arrived),
        "prompt_tokens_per_second": reading_speed(rows),
        "output_tokens_per_second": writing_speed(rows),
        "tokens_per_second": _median(
            row.output_tokens / row.seconds for row in arrived if row.output_tokens and row.seconds
        ),
    }


def timed(rows: Iterable[JudgedReply]) -> list[Timing]:
    """The prefill and decode timings of the streamed replies. Only a stream shows when the first token came."""
    return [
        Timing(
            row.first_token_seconds,
            None if row.prompt_tokens is None else max(0, row.prompt_tokens - (row.cached_tokens or 0)),
            max(0.0, row.seconds - row.first_token_seconds),
            row.output_tokens - 1,
        )
        for row in rows
        if row.reply_class not in (UNSUPPORTED, "error")
        if row.first_token_seconds is not None and row.seconds and row.output_tokens
    ]


def reading_speed(rows: Iterable[JudgedReply]) -> float | None:
    """Prompt tokens that were not cached, per second before the first token."""
    counted = [timing for timing in timed(rows) if timing.tokens_read is not None]
    seconds = sum(timing.reading_seconds for timing in counted)
    return sum(timing.tokens_read or 0 for timing in counted) / seconds if seconds else None


def writing_speed(rows: Iterable[JudgedReply]) -> float | None:
    """Output tokens per second after the first token.

    It is total tokens over total time. A short reply can come in one piece, and so has no useful speed of its own.
    """
    timings = timed(rows)
    seconds = sum(timing.writing_seconds for timing in timings)
    return sum(timing.tokens_written for timing in timings) / seconds if seconds else None


def wilson(count: int, total: int) -> tuple[float, float]:
    """The 95% Wilson score interval for the rate `count / total`."""
    if not total:
        return 0.0, 1.0
    middle, spread = count + _Z**2 / 2, _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    return max(0.0, (middle - spread) / (total + _Z**2)), min(1.0, (middle + spread) / (total + _Z**2))


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None and math.isfinite(value)]
    return statistics.median(known) if known else None
