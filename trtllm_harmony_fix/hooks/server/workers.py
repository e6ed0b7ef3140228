"""The server's view of the engine: its kernel, the plan for its workers, and what they report."""

import functools
import logging
import time
from typing import Any

from ...kernel.diagnosis import Diagnosis
from ...kernel.edits import DEFECTIVE
from ..patcher import Installation
from ..reports import Inbox
from ..worker import entry
from ..worker.audit import AUDIT
from ..worker.kernel_repair import UNVERIFIED

logger = logging.getLogger(__name__)
_GRACE_SECONDS = 3.0


class Workers:
    def __init__(self, own_hooks: Installation) -> None:
        self.diagnosis: Diagnosis | None = None
        self.action = "none"
        self._own_hooks = own_hooks
        self._received: dict[int, dict[str, Any]] = {}
        self._without_package: set[int] = set()
        self._ranks = 0

    def expect(self, ranks: int, hook_names: list[str]) -> dict[str, Any]:
        """Start listening, and return the plan that the workers need."""
        self._ranks, self._received, self._without_package = int(ranks), {}, set()  # YAML may have quoted it
        inbox = Inbox(functools.partial(_receive, self._received, self._without_package))
        return {"hooks": hook_names, "ranks": self._ranks, "inbox": inbox.address}

    @property
    def reports(self) -> list[dict[str, Any]]:
        reports = {rank: entry.refreshed(report) for rank, report in dict(self._received).items()}
        if AUDIT.has_run and not reports:  # an engine in this very process, which no entry point of ours has seen
            reports[0] = entry.report(0, self._own_hooks)
        return [reports[rank] for rank in sorted(reports)]

    @property
    def silent_ranks(self) -> list[int]:
        return sorted(set(range(self._ranks)) - {report["rank"] for report in self.reports})

    @property
    def kernel_is_harmless(self) -> bool:
        return self.diagnosis is not None and self.diagnosis.is_harmless

    @property
    def cache_may_be_spoilt(self) -> bool:
        """A kernel that may be defective, and was not edited, leaves wrong keys and values in the cache."""
        states = self.kernel_status().values() if self.diagnosis else ["unknown"]
        return not self.kernel_is_harmless and (DEFECTIVE in states or "unknown" in states)

    def kernel_status(self) -> dict[str, Any]:
        if self.diagnosis is None:
            return {"action": self.action}
        status, reports = self.diagnosis.to_json() | {"action": self.action}, self.reports
        for name, state in self.diagnosis.defects.items():
            if state == DEFECTIVE and reports and not self.silent_ranks and all(name in r["edited"] for r in reports):
                status |= {name: "edited", "verified_on_gpu": False, "warning": UNVERIFIED}
        return status

    def warn_of_silent_ranks(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        while set(self.silent_ranks) - self._without_package and time.monotonic() < deadline:
            time.sleep(0.05)
        if ranks := self.silent_ranks:
            logger.warning(
                "Engine rank %s never reported, so its kernel may not be repaired and tool calls may still be damaged. "
                "Install trtllm-harmony-fix on every node, or use --harmony-engine no-speculation. Under Ray or RPC, "
                "set TRTLLM_HARMONY=1 there too; then only this machine's ranks can report.",
                ", ".join(map(str, ranks)),
            )


def _receive(received: dict[int, dict[str, Any]], without_package: set[int], report: dict[str, Any]) -> None:
    if "missing" in report:
        without_package.add(report["rank"])
        logger.warning(
            "%(host)s (rank %(rank)d) starts without trtllm-harmony-fix, so its kernel is not repaired: %(missing)s. "
            "Use the same image on every machine, or --harmony-engine no-speculation.",
            report,
        )
        return
    if report["rank"] not in received:
        _log_report(report)
    received[report["rank"]] = report


def _log_report(report: dict[str, Any]) -> None:
    for name, hook in report["hooks"].items():
        if hook["state"] == "applied":
            logger.info("Rank %d, hook %s: applied", report["rank"], name)
        else:
            remedy = " Use --harmony-engine no-speculation." if name == "kernel-repair" else ""
            logger.warning("Rank %d, hook %s: %s (%s).%s", report["rank"], name, hook["state"], hook["detail"], remedy)
    if report["edited"]:
        logger.warning("Rank %d edited the kernel (%s). %s", report["rank"], ", ".join(report["edited"]), UNVERIFIED)
