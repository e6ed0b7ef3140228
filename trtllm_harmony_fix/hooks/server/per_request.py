"""The server's side of `"speculation": false`: whether it can be honoured, and the mark on upstream's own requests."""

import asyncio
import functools
import logging
import time
from contextvars import ContextVar
from typing import Any

from starlette.middleware import Middleware
from starlette.types import ASGIApp

from ...api.errors import BadRequest
from ...serving.speculation_field import SpeculationField
from .. import mark
from ..patcher import DoesNotFit, require
from .process import Process

logger = logging.getLogger(__name__)
HOOK = "per-request"
_REPORT_SECONDS = 3.0


class PerRequest:
    def __init__(self, llm: Any, process: Process) -> None:
        self._llm, self._process, self._args = llm, process, getattr(llm, "args", None)
        self._speculates = self._args is None or bool(getattr(self._args, "speculative_config", None))
        self._is_marked = ContextVar("is_marked", default=False)
        self._lasting_obstacle = self._obstacle_in_settings() if self._speculates else None

    def install(self) -> Middleware:
        """From here on, whatever upstream's handlers ask of the engine for a marked HTTP request is marked."""
        if self._speculates and self._process.settings.per_request and self._args:
            patcher, original = self._process.hooks.new_patcher(), self._llm.generate_async

            @functools.wraps(original)
            def generate_async(*args: Any, **kwargs: Any) -> Any:
                if salt := mark.salt_for(kwargs.get("cache_salt"), is_marked=self._is_marked.get()):
                    kwargs["cache_salt"] = salt
                return original(*args, **kwargs)

            patcher.replace(self._llm, "generate_async", generate_async)
            mark.keep_through_hashing(patcher)
        return Middleware(SpeculationField, needs_mark=self.needs_mark, is_marked=self._is_marked)

    def needs_mark(self) -> bool:
        """For a request that says `"speculation": false`. Raises BadRequest if it could still accept drafts."""
        if obstacle := self._obstacle():
            raise BadRequest("speculation", f"cannot be false here: {obstacle}.", code="unsupported_parameter")
        return self._speculates

    def to_json(self) -> dict[str, Any]:
        obstacle = self._obstacle()
        return {"available": obstacle is None, "reason": obstacle}

    async def announce(self, _: ASGIApp) -> None:
        if not (self._process.settings.per_request and self._speculates):
            return
        deadline = time.monotonic() + _REPORT_SECONDS  # a worker's latest report can be from before its warm-up
        while (obstacle := self._obstacle()) and not self._lasting_obstacle and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        if obstacle:
            logger.warning('Requests with "speculation": false get HTTP 400: %s.', obstacle)
        else:
            logger.info('Requests with "speculation": false accept no drafted token.')

    def _obstacle(self) -> str | None:
        return (self._lasting_obstacle or self._obstacle_in_workers()) if self._speculates else None

    def _obstacle_in_settings(self) -> str | None:
        settings = self._process.settings
        if not settings.per_request:
            return "the server was not started with --harmony-per-request"
        for hook in (HOOK, "worker-entry"):
            if hook in settings.skip:
                return f"--harmony-per-request needs the hook {hook}, which --harmony-skip turns off"
        try:
            require(["llmapi.llm:BaseLLM.generate_async(cache_salt)"])
        except DoesNotFit as error:
            return f"--harmony-per-request does not fit this TensorRT-LLM ({error})"
        unsupported = _unsupported(self._args)
        return unsupported and f"--harmony-per-request does not work with {unsupported}"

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
        is_pipeline = (getattr(self._args, "pipeline_parallel_size", None) or 1) > 1
        if not first.get("has_filled") or not (first["has_clamped"] or is_pipeline):
            return f"no step of the engine has gone through the hook {HOOK} yet"
        return None


def _unsupported(args: Any) -> str | None:
    speculation, cache = getattr(args, "speculative_config", None), getattr(args, "kv_cache_config", None)
    is_known = getattr(speculation, "decoding_type", None) in ("Eagle", "Eagle3", "MTP")
    uses_one_engine = getattr(getattr(speculation, "spec_dec_mode", None), "use_one_engine", None)
    if not (is_known and uses_one_engine and uses_one_engine() and getattr(args, "backend", None) == "pytorch"):
        return "any speculation but one-model Eagle3 or MTP on the pytorch backend"
    # With these, the first token of a step can itself be a draft, or the count is not all that is kept of a step.
    for name in ("use_relaxed_acceptance_for_thinking", "eagle_choices", "use_dynamic_tree"):
        if getattr(speculation, name, None):
            return name
    # These can reuse blocks whatever their salt.
    if getattr(args, "kv_connector_config", None):
        return "kv_connector_config"
    if getattr(cache, "use_kv_cache_manager_v2", None) is True and getattr(cache, "enable_block_reuse", True):
        return "use_kv_cache_manager_v2 while enable_block_reuse is on"
    return None
