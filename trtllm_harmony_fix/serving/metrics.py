"""Counts and logs what happened to each turn. No user's text comes here."""

import asyncio
import bisect
import collections
import contextlib
import itertools
import json
import logging
import statistics
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..harmony.faults import Fault
from ..turn.result import Outcome
from ..turn.runner import Turn
from .meter import Meter
from .turn_queue import TurnQueue

logger = logging.getLogger(__name__)
TOTALS = {
    "prompt_tokens": "Tokens of the prompts that were answered, cached ones included.",
    "cached_tokens": "Those of them that the engine found in its cache.",
    "generated_tokens": "Generated tokens that turns kept.",
    "engine_requests": "Requests that turns submitted to the engine.",
    "resumes": "Turns submitted again after damage.",
    "discarded_tokens": "Generated tokens that no reply kept.",
    "reasoning_restored": "Past calls whose reasoning was put back, summed over requests.",
    "read_ahead_tokens": "Tokens that the engine read before any request waited for them.",
    "guard_rejections": "Requests refused because the fix is not in place.",
    "passed_to_upstream": "Requests to our routes that only TensorRT-LLM's own handler could read.",
}
TOKEN_KINDS = ("prompt", "cached", "generated")
_FIRST_TOKEN_BOUNDS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0)
_OUTPUT_TOKEN_BOUNDS = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05, 0.075, 0.1, 0.25, 0.5, 1.0)
_RECENT_TURNS = 50
_LONGEST_ID = 200  # characters of an id or a route that are logged


class RequestLabel(NamedTuple):
    """What names a request in the log, beside the id of its reply."""

    route: str
    client_id: str | None  # the request's X-Request-Id
    key: str = ""  # the name of its API key


class Traffic:
    """Counts the requests that may be using the engine, on every route."""

    def __init__(self) -> None:
        self.running = 0
        self.ended = 0
        self._is_idle = asyncio.Event()
        self._is_idle.set()

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        self.running += 1
        self._is_idle.clear()
        try:
            yield
        finally:
            self.running -= 1
            self.ended += 1
            if not self.running:
                self._is_idle.set()

    async def idle(self) -> None:
        await self._is_idle.wait()


class _Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0
        self._recent: collections.deque[float] = collections.deque(maxlen=_RECENT_TURNS)

    def add(self, seconds: float | None) -> None:
        if seconds is not None:
            self._counts[bisect.bisect_left(self._bounds, seconds)] += 1
            self._sum += seconds
            self._recent.append(seconds)

    def to_json(self) -> dict[str, Any]:
        names = [*map(str, self._bounds), "+Inf"]
        return {
            "buckets": dict(zip(names, itertools.accumulate(self._counts), strict=True)),
            "sum": self._sum,
            "recent_median": statistics.median(self._recent) if self._recent else None,
        }


class Metrics:
    def __init__(self) -> None:
        self.turns = collections.Counter(dict.fromkeys((outcome.value for outcome in Outcome), 0))
        self.faults: collections.Counter[str] = collections.Counter()
        self.totals = collections.Counter(dict.fromkeys(TOTALS, 0))
        self.by_key: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self.traffic = Traffic()
        self._to_first_token = _Histogram(_FIRST_TOKEN_BOUNDS)
        self._per_output_token = _Histogram(_OUTPUT_TOKEN_BOUNDS)

    def record(self, request_id: str, label: RequestLabel, meter: Meter, turn: Turn) -> None:
        """Count a turn that has ended, and log its one line."""
        history, choice = turn.history, meter.turns.index(turn)
        outcome, times = (history.outcome or Outcome.DISCONNECTED).value, meter.times_of(choice)
        prompt = {"prompt_tokens": meter.prompt_tokens, "cached_tokens": meter.cached_tokens}
        self.turns[outcome] += 1
        self.totals.update(
            generated_tokens=turn.tokens,
            engine_requests=len(history.attempts),
            resumes=history.resumes,
            discarded_tokens=history.discarded_tokens,
        )
        # The choices share one prompt, so it counts once, as in `usage`.
        read = prompt if choice == 0 and times.to_first_token is not None else {}
        self.totals.update(read)
        if label.key:
            self.by_key[label.key].update(read, turns=1, generated_tokens=turn.tokens)
        self._to_first_token.add(times.to_first_token)
        self._per_output_token.add(times.per_output_token)
        details = {
            "key": label.key or None,
            "route": label.route,
            **prompt,
            "generated_tokens": turn.tokens,
            "first_token_ms": None if times.to_first_token is None else round(1000 * times.to_first_token),
            "total_ms": round(1000 * times.total),
            "x_request_id": json.dumps(label.client_id[:_LONGEST_ID]) if label.client_id else None,
        }
        self._log(request_id, f"outcome={outcome} resumes={history.resumes}", history.faults, details)

    def record_upstream_turn(self, key: str, route: str, tokens: Mapping[str, int]) -> None:
        """Counts and logs a turn that upstream answered. `tokens` holds the counts that its reply stated, by kind."""
        counts = {f"{kind}_tokens": tokens[kind] for kind in TOKEN_KINDS if kind in tokens}
        self.by_key[key].update(counts, turns=1)
        details = "".join(f" {name}={count}" for name, count in counts.items())
        logger.info("outcome=unchanged key=%s route=%s%s", key, ascii(route[:_LONGEST_ID])[1:-1], details)

    def record_faults(self, request_id: str, faults: Iterable[Fault], summary: str) -> None:
        """Counts and logs the faults of a reply that upstream wrote, and that therefore has no Turn."""
        if faults := list(faults):
            self._log(request_id, summary, faults, {})

    def _log(self, request_id: str, summary: str, faults: Collection[Fault], details: Mapping[str, object]) -> None:
        self.faults.update(codes := [fault.code for fault in faults])
        fields = {"faults": ",".join(codes) or None, **details}
        text = " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
        level = logging.INFO if all(fault.is_steering for fault in faults) else logging.WARNING
        logger.log(level, "request=%s %s %s", ascii(request_id[:_LONGEST_ID])[1:-1], summary, text)

    def to_json(self, queue: TurnQueue) -> dict[str, Any]:
        """The part of /harmony/status that holds the queue, the counters and the times."""
        running, waiting, used = queue.running, queue.waiting, ("turns", *(f"{kind}_tokens" for kind in TOKEN_KINDS))
        return {
            "requests_running": self.traffic.running,
            "requests_waiting": sum(waiting.values()),
            "keys": {
                key: {"running": running[key], "waiting": waiting.get(key, 0)}
                | {name: self.by_key[key][name] for name in used}
                for key in sorted({*self.by_key, *running, *waiting} - {""})
            },
            "counters": {"turns": dict(self.turns), "faults": dict(self.faults), **self.totals},
            "times": {
                "time_to_first_token_seconds": self._to_first_token.to_json(),
                "time_per_output_token_seconds": self._per_output_token.to_json(),
            },
        }


def accepted_drafts(worker_reports: Iterable[Mapping[str, Any]]) -> dict[str, Any] | None:
    """How many drafts were accepted at each position of a step.

    The figures come from the first rank that counts them, since all ranks of a model take the same steps.
    """
    if not (audit := next((report["audit"] for report in worker_reports if report["audit"]), None)):
        return None
    steps = {int(tokens): count for tokens, count in audit["steps_by_accepted_tokens"].items()}
    accepted = {
        str(position): sum(count for tokens, count in steps.items() if tokens > position)
        for position in range(1, max(steps, default=0))  # a step's last token is the model's own
    }
    return {"steps": audit["steps"], "accepted": accepted}
