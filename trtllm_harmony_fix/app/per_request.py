"""The server's side of `"speculation": false`: whether it can be honoured."""

import asyncio
import logging
import time
from typing import Any

from starlette.types import ASGIApp

from ..api.errors import unsupported
from ..base.catalogue import HOOKS
from ..base.speculation import Speculation, setting
from ..trtllm.draftless import ignores_salts
from ..trtllm.lookup import misfit
from .process import Process

logger = logging.getLogger(__name__)
HOOK = "per-request"
_REPORT_SECONDS = 3.0


class PerRequest:
    def __init__(self, llm_args: Any, speculation: Speculation | None, process: Process) -> None:
        self._args, self._speculation, self._process = llm_args, speculation, process
        self.is_wanted = bool(speculation) and process.settings.per_request
        self._lasting_obstacle = self._obstacle_in_settings() if self._speculation else None

    def needs_salt(self) -> bool:
        """For a request that says `"speculation": false`. Raises BadRequest if it could still accept drafts."""
        if obstacle := self._obstacle():
            raise unsupported("speculation", f"cannot be false here: {obstacle}.")
        return bool(self._speculation)

    def to_json(self) -> dict[str, Any]:
        obstacle = self._obstacle()
        return {"available": obstacle is None, "reason": obstacle}

    async def announce(self, _: ASGIApp) -> None:
        if not self.is_wanted:
            return
        deadline = time.monotonic() + _REPORT_SECONDS  # a worker's latest report can be from before its warm-up
        while (obstacle := self._obstacle()) and not self._lasting_obstacle and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        if obstacle:
            logger.warning('Requests with "speculation": false get HTTP 400: %s.', obstacle)
        else:
            logger.info('Requests with "speculation": false accept no drafted token.')

    def _obstacle(self) -> str | None:
        return (self._lasting_obstacle or self._obstacle_in_workers()) if self._speculation else None

    def _obstacle_in_settings(self) -> str | None:
        settings = self._process.settings
        if not settings.per_request:
            return "the server was not started with --harmony-per-request"
        for hook in (HOOK, "worker-entry"):
            if hook in settings.skip:
                return f"--harmony-per-request needs the hook {hook}, which --harmony-skip turns off"
        if problem := misfit(HOOKS["cache-salt"].needs):
            return f"--harmony-per-request does not fit this TensorRT-LLM ({problem})"
        conflict = _conflicting_option(self._args, self._speculation)
        return conflict and f"--harmony-per-request does not work with {conflict}"

    def _obstacle_in_workers(self) -> str | None:
        """All ranks must accept the same tokens, so one without the hook rules it out."""
        workers = self._process.workers
        if not (reports := workers.reports) or workers.silent_ranks:
            return f"engine rank {min(workers.silent_ranks, default=0)} has not reported the hook {HOOK}"
        for report in reports:
            hook = report["hooks"].get(HOOK, {"state": "missing", "detail": "it was never applied"})
            if cause := (report.get("per_request") or {}).get("stopped_by") or hook["detail"]:
                return f"the hook {HOOK} is not in place on engine rank {report['rank']} ({cause})"
        # Only ranks on this machine go on reporting, and in a pipeline only the last one accepts tokens.
        first = reports[0].get("per_request") or {}
        is_pipeline = (setting(self._args, "pipeline_parallel_size") or 1) > 1
        if not first.get("has_filled") or not (first["has_clamped"] or is_pipeline):
            return f"no step of the engine has gone through the hook {HOOK} yet"
        return None


def _conflicting_option(args: Any, speculation: Speculation | None) -> str | None:
    is_known = speculation and speculation.is_one_model and speculation.kind in ("Eagle", "Eagle3", "MTP")
    if not (is_known and setting(args, "backend") == "pytorch"):
        return "any speculation but one-model Eagle3 or MTP on the pytorch backend"
    # With these, the first token of a step can itself be a draft, or the count is not all that is kept of a step.
    for name in ("use_relaxed_acceptance_for_thinking", "eagle_choices", "use_dynamic_tree"):
        if getattr(args.speculative_config, name, None):
            return name
    return ignores_salts(args)
