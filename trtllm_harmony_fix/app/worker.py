"""The start-up of a process that runs the engine: it applies the hooks that the server ordered, and reports back.

Orders hold `hooks`, the names to apply, `ranks`, and `inbox`, the server's address.
"""

import contextlib
import json
import logging
import os
import socket
from collections.abc import Iterable, Iterator
from typing import Any

from ..base.catalogue import WORKER_HOOKS
from ..base.log import show_log
from ..hooks import kernel_repair, per_request, sampler_audit
from ..hooks.patcher import Installation
from ..trtllm.lookup import find
from .reports import keep_reporting, send

logger = logging.getLogger(__name__)
ORDERS_VARIABLE = "TRTLLM_HARMONY_WORKER_PLAN"  # for workers that inherit the server's environment
_hooks = Installation()
_orders_followed: list[dict[str, Any]] = []


def current_orders() -> dict[str, Any] | None:
    return json.loads(os.environ.get(ORDERS_VARIABLE) or "null")  # type: ignore[no-any-return]


def await_orders() -> None:
    _hooks.apply("worker-setup", around_setup)


@contextlib.contextmanager
def around_setup(worker: Any) -> Iterator[None]:
    if orders := current_orders():
        follow(orders)
    yield


def follow(orders: dict[str, Any]) -> dict[str, Any] | None:
    """Returns this rank's report if the server is on another machine, for the first rank to relay."""
    if orders in _orders_followed:
        return None
    _orders_followed.append(orders)
    try:
        show_log()
        for name in orders["hooks"]:
            _hooks.apply(name)
        rank = int(find("mpi_rank")())
        if not send(orders["inbox"], _report(rank)):
            return _report(rank) | {"audit": None, "per_request": None}  # sent once, they would stand still
        keep_reporting(orders["inbox"], lambda: _report(rank))
    except Exception:
        logger.exception("The worker's hooks could not be set up. The engine starts without them.")
    return None


def relay(orders: dict[str, Any], reports: Iterable[dict[str, Any]]) -> None:
    try:
        for report in reports:
            send(orders["inbox"], report)
    except OSError:
        logger.exception("The other machines' reports could not be passed to the server.")


def download_less() -> None:
    show_log()
    _hooks.apply("download")


def refreshed(sent: dict[str, Any]) -> dict[str, Any]:
    """An engine in the server's own process need not wait for its next report."""
    is_own = (sent["host"], sent["pid"]) == (socket.gethostname(), os.getpid())
    return _report(sent["rank"]) if is_own else sent


def _report(rank: int) -> dict[str, Any]:
    return {
        "rank": rank,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "hooks": {hook.name: fit._asdict() for hook in WORKER_HOOKS if (fit := _hooks.fits.get(hook.name))},
        "edited": sorted(kernel_repair.edited),
        "audit": sampler_audit.AUDIT.to_json() if _hooks.is_applied("sampler-audit") else None,
        "per_request": per_request.masks[0].to_json() if per_request.masks else None,
    }
