"""The start-up of a process that runs the engine: it applies the hooks that the server ordered, and reports back."""

import contextlib
import json
import logging
import os
import socket
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from ..base.catalogue import WORKER_HOOKS
from ..base.log import show_log
from ..hooks.in_worker import kernel_repair, per_request, sampler_audit
from ..hooks.patcher import Installation
from ..kernel.diagnosis import diagnose_installed
from ..trtllm.facts import worker_figures
from ..trtllm.lookup import find
from .reports import Orders, Report, keep_reporting, send

logger = logging.getLogger(__name__)
ORDERS_VARIABLE = "TRTLLM_HARMONY_WORKER_ORDERS"  # for workers that inherit the server's environment
# These hooks are applied on every rank or on none, since ranks that disagree on a batch wait for each other for ever.
_CHANGE_THE_BATCH = ("finish-prefill", "draft-budget", "step-budget")
_hooks = Installation()


class _Rank:
    """This process as one rank of the engine, with the hooks that one start of the server ordered."""

    def __init__(self, orders: Orders, is_on_every_rank: bool) -> None:
        self.orders, self.number = orders, int(find("mpi_rank")())
        self._is_on_every_rank = is_on_every_rank
        self.worker: weakref.ref[Any] | None = None  # upstream's worker, once its engine is set up
        for name in orders["hooks"]:
            if is_on_every_rank or name not in _CHANGE_THE_BATCH:
                _hooks.apply(name)
        is_judged = orders["judge_kernel"]
        self._kernel_is_right = diagnose_installed(None).is_right_with(kernel_repair.edited) if is_judged else None

    def report(self) -> Report:
        fits = {hook.name: fit for hook in WORKER_HOOKS if (fit := _hooks.present_fit(hook.name))}
        return {
            "rank": self.number,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "hooks": {name: {"state": fit.state, "detail": fit.detail} for name, fit in fits.items()},
            "is_on_every_rank": self._is_on_every_rank,
            "edited": sorted(kernel_repair.edited),
            "kernel_is_right": self._kernel_is_right,
            "engine": worker_figures(self.worker()) if self.worker else None,
            "audit": sampler_audit.AUDIT.to_json() if _hooks.is_applied("sampler-audit") else None,
            "per_request": per_request.masks[0].to_json() if per_request.masks else None,
        }


_ranks: list[_Rank] = []  # one for each start; the last is the current one


def current_orders() -> Orders | None:
    return json.loads(os.environ.get(ORDERS_VARIABLE) or "null")  # type: ignore[no-any-return]


def await_orders() -> None:
    _hooks.apply("worker-setup", around_setup)


@contextlib.contextmanager
def around_setup(worker: Any) -> Iterator[None]:
    if orders := current_orders():
        follow(orders)
    yield
    if _ranks and not _ranks[-1].worker:
        _ranks[-1].worker = weakref.ref(worker)
        with _never_failing("The engine's figures could not be sent to the server."):
            send(_ranks[-1].orders["inbox"], _ranks[-1].report())


def follow(orders: Orders, is_on_every_rank: bool = True) -> Report | None:
    """Applies the ordered hooks, and starts reporting to the server.

    If the server is on another machine, returns this rank's report for the first rank to relay.
    """
    if any(rank.orders == orders for rank in _ranks):
        return None
    with _never_failing("The worker's hooks could not be set up, so it will not report."):
        show_log()
        _ranks.append(rank := _Rank(orders, is_on_every_rank))
        if not send(orders["inbox"], rank.report()):
            # A relayed report is sent only once, so these running figures would go stale.
            return rank.report() | {"audit": None, "per_request": None}
        keep_reporting(orders["inbox"], rank.report)
    return None


def relay(orders: Orders, reports: Iterable[dict[str, Any]]) -> None:
    with _never_failing("The other machines' reports could not be passed to the server."):
        for report in reports:
            send(orders["inbox"], report)


def apply_download_hook() -> None:
    show_log()
    _hooks.apply("download")


def refreshed(sent: Report) -> Report:
    """A fresh report in place of `sent` if that rank runs in the server's own process, and otherwise `sent`."""
    is_own = (sent["host"], sent["pid"]) == (socket.gethostname(), os.getpid())
    return _ranks[-1].report() if is_own and _ranks else sent


@contextlib.contextmanager
def _never_failing(message: str) -> Iterator[None]:
    """Logs an error instead of raising it into the worker. The server decides what a missing report means."""
    try:
        yield
    except Exception:
        logger.exception(message)
