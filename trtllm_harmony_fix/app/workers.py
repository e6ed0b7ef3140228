"""The server's view of the engine's workers: it gives them their orders, and hears what they report."""

import contextlib
import functools
import json
import logging
import os
import signal
import threading
import time
from typing import Any

import psutil

from ..trtllm.facts import EngineFigures
from . import rank as own_rank
from .exits import exit_now, has_ended, with_descendants
from .reports import Inbox, Orders, Report, send

logger = logging.getLogger(__name__)
_GRACE_SECONDS = 3.0
_EVERY = 0.5  # seconds
_KILLED = (
    "The process of engine rank %d ended while the weights were loading. Unless an error above says otherwise, memory "
    "probably ran out and the system killed it. Stop other models, or lower free_gpu_memory_fraction."
)


def is_extra_front_end() -> bool:
    """Whether this is one of the extra server processes that later releases can start.

    They share the first one's port and engine.
    """
    return "TLLM_EXECUTOR_FRONTEND_ID" in os.environ


class Workers:
    def __init__(self, *, watch_load: bool = False) -> None:
        """With `watch_load`, the process exits if a worker dies during the load.

        That is for trtllm-serve's own process. Another program may mean to outlive a load that fails.
        """
        self.processes: dict[int, psutil.Process] = {}  # by rank, for the ranks on this machine
        # The workers and their descendants, which must all end with the server.
        self.process_tree: set[psutil.Process] = set()
        self._watches_load, self._has_loaded, self._after_load = watch_load, threading.Event(), contextlib.ExitStack()
        self._received: dict[int, Report] = {}
        self._without_package: set[int] = set()
        self._ranks = 0

    def give_orders(self, ranks: int, hooks: list[str], *, judge_kernel: bool = False) -> None:
        """Tells the workers that start next to apply these hooks, and to report. With no ranks, they are left alone."""
        self._ranks, self._received, self._without_package, self.processes = ranks, {}, set(), {}
        inherited, os.environ[own_rank.ORDERS_VARIABLE] = own_rank.current_orders(), ""
        if not ranks:
            return
        inbox = Inbox(functools.partial(_receive, self._received, self._without_package, self.processes, []))
        # An extra front end starts no workers, so it asks the first front end to pass their reports on.
        if inherited and is_extra_front_end():
            send(inherited["inbox"], {"front_end": inbox.address})
        else:
            orders: Orders = {"hooks": hooks, "judge_kernel": judge_kernel, "ranks": ranks, "inbox": inbox.address}
            os.environ[own_rank.ORDERS_VARIABLE] = json.dumps(orders)
            if self._watches_load:
                self._watch_load()

    def _watch_load(self) -> None:
        """While the weights load, exits at once on a signal, and soon after a worker dies.

        Upstream would wait for ever for a worker that was killed, and at Ctrl-C it would wait for the whole load.
        """
        self._has_loaded.clear()
        threading.Thread(target=self._exit_if_a_worker_ends, name="harmony-load", daemon=True).start()
        for number in (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ():
            before = signal.signal(number, lambda given, _: exit_now(128 + given, self.process_tree))
            self._after_load.callback(signal.signal, number, before)

    def _exit_if_a_worker_ends(self) -> None:
        while not self._has_loaded.wait(_EVERY):
            self._update_process_tree()
            # After an error of its own a worker ends too, and upstream then needs a moment to raise that error.
            if (ended := self.ended_ranks) and not self._has_loaded.wait(_GRACE_SECONDS):
                logger.critical(_KILLED, ended[0])
                exit_now(1, self.process_tree)

    def wait_for_reports(self) -> None:
        """Waits for the workers' reports once the engine has started, and warns of any rank that sent none.

        The reports were sent before the engine started, so the wait is short.
        """
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._ranks and time.monotonic() < deadline:
            if 0 in self.engines and self._without_package.issuperset(self.silent_ranks):
                break
            time.sleep(0.02)
        self._has_loaded.set()
        self._after_load.close()
        self._update_process_tree()
        if ranks := self.silent_ranks:
            logger.warning(
                "Engine rank %s never reported. Install trtllm-harmony-fix on every node. Under Ray, set "
                "TRTLLM_HARMONY=1 there too; then only this machine's ranks can report.",
                ", ".join(map(str, ranks)),
            )

    def _update_process_tree(self) -> None:
        """Records the workers' descendants while the workers are alive.

        The children of a worker that has been killed can no longer be traced to it.
        """
        if not is_extra_front_end():
            self.process_tree = self.process_tree | with_descendants(self.processes.copy().values())

    @property
    def ended_ranks(self) -> list[int]:
        return [rank for rank, process in self.processes.copy().items() if has_ended(process)]

    @property
    def reports(self) -> list[Report]:
        return [own_rank.refreshed(report) for _, report in sorted(dict(self._received).items())]

    @property
    def silent_ranks(self) -> list[int]:
        return sorted(set(range(self._ranks)) - set(self._received))

    @property
    def engines(self) -> dict[int, EngineFigures]:
        """The latest figures of each rank on this machine."""
        return {report["rank"]: report["engine"] for report in self.reports if report["engine"]}


def _receive(
    received: dict[int, Report],
    without_package: set[int],
    processes: dict[int, psutil.Process],
    front_ends: list[dict[str, str]],
    report: Any,
) -> None:
    """Handles one message from the inbox.

    `report` is a Report, a notice that a rank lacks this package, or the address of an extra front end.
    """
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
    # Only a rank on this machine reports twice. The pid of a rank on another machine means nothing here.
    elif report["rank"] not in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes[report["rank"]] = psutil.Process(report["pid"])
    received[report["rank"]] = report


def _log_report(report: Report) -> None:
    for name, hook in report["hooks"].items():
        if hook["state"] == "applied":
            logger.info("Rank %d, hook %s: applied", report["rank"], name)
        else:
            logger.warning("Rank %d, hook %s: %s (%s).", report["rank"], name, hook["state"], hook["detail"])
    if report["edited"]:
        logger.info("Rank %d edited the kernel (%s).", report["rank"], ", ".join(report["edited"]))
