"""Applies the worker's hooks by the server's plan, and reports back."""

import functools
import json
import logging
import os
import socket
from collections.abc import Callable, Iterable
from typing import Any

from ...base.catalogue import HOOKS
from ...base.log import show_log
from ..patcher import Installation, find
from ..reports import keep_reporting, send
from . import kernel_repair, per_request
from .audit import AUDIT

logger = logging.getLogger(__name__)
PLAN_VARIABLE = "TRTLLM_HARMONY_WORKER_PLAN"
_hooks = Installation()
_plans_followed: list[dict[str, Any]] = []


def prepare(plan: dict[str, Any]) -> dict[str, Any] | None:
    """`plan` holds `hooks`, the names to apply, `ranks`, and `inbox`, the server's address.

    Returns this rank's report if the server is on another machine, for the first rank to relay.
    """
    if plan in _plans_followed:
        return None
    _plans_followed.append(plan)
    try:
        show_log()
        _hooks.apply([hook for hook in HOOKS if hook.name in plan["hooks"]], skip=())
        rank = _rank()
        if not send(plan["inbox"], report(rank, _hooks)):
            return report(rank, _hooks) | {"audit": None, "per_request": None}  # sent once, they would stand still
        keep_reporting(plan["inbox"], lambda: report(rank, _hooks))
    except Exception:
        logger.exception("The worker's hooks could not be set up. The engine starts without them.")
    return None


def relay(plan: dict[str, Any], reports: Iterable[dict[str, Any]]) -> None:
    try:
        for one in reports:
            send(plan["inbox"], one)
    except OSError:
        logger.exception("The other machines' reports could not be passed to the server.")


def report(rank: int, hooks: Installation) -> dict[str, Any]:
    states = {hook.name: hooks.states[hook.name] for hook in HOOKS if hook.in_worker and hook.name in hooks.states}
    return {
        "rank": rank,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "hooks": {name: {"state": state, "detail": detail} for name, (state, detail) in states.items()},
        "edited": sorted(kernel_repair.edited),
        "audit": AUDIT.to_json() if hooks.is_applied("sampler-audit") else None,
        "per_request": per_request.state() if hooks.is_applied("per-request") else None,
    }


def refreshed(sent: dict[str, Any]) -> dict[str, Any]:
    """An engine in the server's own process need not wait for its next report."""
    is_own = (sent["host"], sent["pid"]) == (socket.gethostname(), os.getpid())
    return report(sent["rank"], _hooks) if is_own else sent


def prepare_before_engine(worker_class: Any) -> Callable[..., Any]:
    """A `setup_engine` for workers that `worker_main` does not start: in the server's process, or under Ray or RPC."""
    original = worker_class.setup_engine

    @functools.wraps(original)
    def setup_engine(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (plan := os.environ.get(PLAN_VARIABLE)) and not _plans_followed:
            prepare(json.loads(plan))
        return original(self, *args, **kwargs)

    return setup_engine


def _rank() -> int:
    return int(find("tensorrt_llm._utils", "mpi_rank")())
