"""The server's view of the engine: its kernel, the orders for its workers, and what they report."""

import contextlib
import functools
import json
import logging
import os
import time
from collections.abc import Iterator
from typing import Any

from ..hooks.kernel_repair import UNVERIFIED
from ..kernel.diagnosis import Diagnosis
from ..kernel.edits import DEFECTIVE
from ..launch.kernel_decision import KernelAction
from . import worker
from .reports import Inbox

logger = logging.getLogger(__name__)
_GRACE_SECONDS = 3.0


class Workers:
    def __init__(self) -> None:
        self.diagnosis: Diagnosis | None = None
        self.action = KernelAction.NONE
        self._received: dict[int, dict[str, Any]] = {}
        self._without_package: set[int] = set()
        self._ranks = 0

    def give_orders(self, ranks: int, hooks: list[str]) -> None:
        """The workers that start next apply these hooks, and report."""
        self._ranks, self._received, self._without_package = ranks if hooks else 0, {}, set()
        os.environ[worker.ORDERS_VARIABLE] = ""
        if hooks:
            inbox = Inbox(functools.partial(_receive, self._received, self._without_package))
            os.environ[worker.ORDERS_VARIABLE] = json.dumps({"hooks": hooks, "ranks": ranks, "inbox": inbox.address})

    @contextlib.contextmanager
    def heard(self) -> Iterator[None]:
        """Round the engine's start."""
        try:
            yield
        except Exception:
            if self.action is KernelAction.REPAIR:
                logger.error("The engine failed to start with its kernel edited. %s", UNVERIFIED)
            raise
        self._warn_of_silent_ranks()

    @property
    def reports(self) -> list[dict[str, Any]]:
        return [worker.refreshed(report) for _, report in sorted(dict(self._received).items())]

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
            return {"action": self.action.value}
        status, reports = self.diagnosis.to_json() | {"action": self.action.value}, self.reports
        for name, state in self.diagnosis.defects.items():
            if state == DEFECTIVE and reports and not self.silent_ranks and all(name in r["edited"] for r in reports):
                status |= {name: "edited", "verified_on_gpu": False, "warning": UNVERIFIED}
        return status

    def _warn_of_silent_ranks(self) -> None:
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
