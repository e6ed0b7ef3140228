"""The server's side of `"speculation": false`: whether it can be honoured."""

import asyncio
import logging
import time
from typing import Any

from starlette.types import ASGIApp

from ..api.errors import unsupported
from ..launch.plan import Plan
from .workers import Workers

logger = logging.getLogger(__name__)
HOOK = "per-request"
_REPORT_SECONDS = 3.0


class PerRequest:
    def __init__(self, plan: Plan, workers: Workers, *, is_asked_for: bool, is_pipeline: bool) -> None:
        self._plan, self._workers, self._is_pipeline = plan, workers, is_pipeline
        self._is_wanted = is_asked_for and plan.speculation is not None

    def needs_salt(self) -> bool:
        """Whether a request with `"speculation": false` needs the draftless cache salt, as it does under speculation.

        Raises BadRequest if the engine could still accept drafts for that request.
        """
        if obstacle := self._obstacle():
            raise unsupported("speculation", f"cannot be false here: {obstacle}.")
        return self._plan.speculation is not None

    def to_json(self) -> dict[str, Any]:
        obstacle = self._obstacle()
        return {"available": obstacle is None, "reason": obstacle}

    async def announce(self, _: ASGIApp) -> None:
        if not self._is_wanted:
            return
        deadline = time.monotonic() + _REPORT_SECONDS  # a worker's latest report can be from before its warm-up
        while (obstacle := self._obstacle()) and not self._plan.per_request_obstacle and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        if obstacle:
            logger.warning('Requests with "speculation": false get HTTP 400: %s.', obstacle)
        else:
            logger.info('Requests with "speculation": false accept no drafted token.')

    def _obstacle(self) -> str | None:
        return (self._plan.per_request_obstacle or self._obstacle_in_workers()) if self._plan.speculation else None

    def _obstacle_in_workers(self) -> str | None:
        """Why the workers cannot honour the field, or None.

        All ranks must accept the same tokens, so every rank needs the hook.
        """
        workers = self._workers
        if not (reports := workers.reports) or workers.silent_ranks:
            return f"engine rank {min(workers.silent_ranks, default=0)} has not reported the hook {HOOK}"
        for report in reports:
            mask, hook = report["per_request"], report["hooks"].get(HOOK)
            if cause := (mask and mask["stopped_by"]) or (hook["detail"] if hook else "it was never applied"):
                return f"the hook {HOOK} is not in place on engine rank {report['rank']} ({cause})"
        # Only ranks on this machine go on reporting, and in a pipeline only the last one accepts tokens.
        first = reports[0]["per_request"]
        if not (first and first["has_filled"] and (first["has_clamped"] or self._is_pipeline)):
            return f"no step of the engine has gone through the hook {HOOK} yet"
        return None
