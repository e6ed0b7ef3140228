"""The server's view of the engine's workers: it gives them their orders, and hears what they report."""

import functools
import json
import logging
import os
import socket
import time
from typing import Any

import psutil

from ..hooks.kernel_repair import UNVERIFIED
from . import worker
from .reports import Inbox, send

logger = logging.getLogger(__name__)
_GRACE_SECONDS = 3.0


def is_further_front_end() -> bool:
    """Later releases can start more server processes. They share the first one's port and engine."""
    return "TLLM_EXECUTOR_FRONTEND_ID" in os.environ


class Workers:
    def __init__(self) -> None:
        self._received: dict[int, dict[str, Any]] = {}
        self._without_package: set[int] = set()
        self._ranks = 0

    def give_orders(self, ranks: int, hooks: list[str], *, judge_kernel: bool = False) -> None:
        """The workers that start next apply these hooks, and report. With no ranks, they are left alone."""
        self._ranks, self._received, self._without_package = ranks, {}, set()
        inherited, os.environ[worker.ORDERS_VARIABLE] = worker.current_orders(), ""
        if not ranks:
            return
        inbox = Inbox(functools.partial(_receive, self._received, self._without_package, []))
        if inherited and is_further_front_end():  # it starts no workers, so the first one passes their reports on
            send(inherited["inbox"], {"front_end": inbox.address})
        else:
            orders = {"hooks": hooks, "judge_kernel": judge_kernel, "ranks": ranks, "inbox": inbox.address}
            os.environ[worker.ORDERS_VARIABLE] = json.dumps(orders)

    def hear(self) -> None:
        """Once the engine has started. Its reports were sent before that, so the wait is short."""
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._ranks and time.monotonic() < deadline:
            if 0 in self.engines and self._without_package.issuperset(self.silent_ranks):
                break
            time.sleep(0.02)
        if ranks := self.silent_ranks:
            logger.warning(
                "Engine rank %s never reported. Install trtllm-harmony-fix on every node. Under Ray or RPC, set "
                "TRTLLM_HARMONY=1 there too; then only this machine's ranks can report.",
                ", ".join(map(str, ranks)),
            )

    @property
    def reports(self) -> list[dict[str, Any]]:
        return [worker.refreshed(report) for _, report in sorted(dict(self._received).items())]

    @property
    def silent_ranks(self) -> list[int]:
        return sorted(set(range(self._ranks)) - set(self._received))

    @property
    def engines(self) -> dict[int, dict[str, Any]]:
        """The latest figures of each rank on this machine."""
        return {report["rank"]: report["engine"] for report in self.reports if report["engine"]}

    def processes_here(self) -> dict[int, psutil.Process]:
        here = [report for report in self.reports if report["engine"] and report["host"] == socket.gethostname()]
        return {report["rank"]: psutil.Process(report["pid"]) for report in here if psutil.pid_exists(report["pid"])}


def _receive(
    received: dict[int, dict[str, Any]],
    without_package: set[int],
    front_ends: list[dict[str, str]],
    report: dict[str, Any],
) -> None:
    if "front_end" in report:
        front_ends.append(report["front_end"])
        for earlier in received.values():
            send(report["front_end"], earlier)
        return
    for front_end in front_ends:
        send(front_end, report)
    if "missing" in report:
        without_package.add(report["rank"])
        logger.warning(
            "%(host)s (rank %(rank)d) starts without trtllm-harmony-fix: %(missing)s. "
            "Use the same image on every machine.",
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
            logger.warning("Rank %d, hook %s: %s (%s).", report["rank"], name, hook["state"], hook["detail"])
    if report["edited"]:
        logger.warning("Rank %d edited the kernel (%s). %s", report["rank"], ", ".join(report["edited"]), UNVERIFIED)
