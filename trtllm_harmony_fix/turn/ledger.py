"""Counts and logs what happened to each turn. No text of a request or a reply comes here."""

import collections
import logging
from collections.abc import Iterable
from typing import Any

from ..harmony.faults import Fault
from .result import Outcome
from .runner import History

logger = logging.getLogger(__name__)


class Ledger:
    def __init__(self) -> None:
        self.turns = collections.Counter(dict.fromkeys((outcome.value for outcome in Outcome), 0))
        self.faults: collections.Counter[str] = collections.Counter()
        self.totals = collections.Counter(engine_requests=0, resumes=0, discarded_tokens=0, guard_rejections=0)

    def record(self, request_id: str, history: History) -> None:
        outcome = history.outcome or Outcome.DISCONNECTED
        self.turns[outcome.value] += 1
        self.totals.update(
            engine_requests=len(history.attempts), resumes=history.resumes, discarded_tokens=history.discarded_tokens
        )
        self.record_faults(request_id, history.faults, f"outcome={outcome.value} resumes={history.resumes}")

    def record_faults(self, request_id: str, faults: Iterable[Fault], summary: str) -> None:
        if faults := list(faults):
            self.faults.update(fault.code for fault in faults)
            level = logging.INFO if all(fault.is_steering for fault in faults) else logging.WARNING
            codes = ",".join(fault.code for fault in faults)
            logger.log(level, "request=%s %s faults=%s", ascii(request_id[:100])[1:-1], summary, codes)

    def snapshot(self) -> dict[str, Any]:
        return {"turns": dict(self.turns), "faults": dict(self.faults), **self.totals}
