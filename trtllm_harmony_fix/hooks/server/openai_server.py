"""The one wrapper of `OpenAIServer.__init__`. It builds the service and the guard, and installs the middleware."""

import asyncio
import functools
import logging
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from starlette.middleware import Middleware
from starlette.types import ASGIApp

from ...api.store import Store
from ...base.checkpoint import is_gpt_oss
from ...serving.asgi import MESSAGES
from ...serving.guard import Guard
from ...serving.middleware import ROUTE_OF_HOOK, HarmonyMiddleware, Setup
from ...serving.other_models import Watch
from ...serving.recorder import Recorder
from ...serving.self_test import SelfTest
from ...serving.service import Service, ServiceSettings
from ...turn.repetition import LOOP_LIMITS
from ..patcher import DoesNotFit, Patcher, find
from .backend import EngineBackend, is_one_model
from .eras import Upstream
from .per_request import PerRequest
from .process import Process

logger = logging.getLogger(__name__)


def install(patcher: Patcher, process: Process) -> None:
    server_class = find("tensorrt_llm.serve.openai_server", "OpenAIServer")
    original = server_class.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not hasattr(getattr(self, "app", None), "user_middleware"):
            raise SystemExit(
                "trtllm-harmony: the guard cannot be installed, because OpenAIServer has no FastAPI `app`."
            )
        per_request = PerRequest(Upstream(self).llm, process)
        # Innermost, so that upstream's middleware and the user's own, such as authentication, still run first.
        self.app.user_middleware.append(Middleware(HarmonyMiddleware, setup=_setup(self, process, per_request)))
        # After the service is built, and inside it: the service marks its own requests.
        self.app.user_middleware.append(per_request.install())

    patcher.replace(server_class, "__init__", __init__)


def guard_for(process: Process, *, is_at_risk: bool = True, **facts: bool) -> Guard:
    unfixed = [route for hook, route in ROUTE_OF_HOOK.items() if not process.hooks.is_applied(hook)]
    return Guard(
        mode=process.settings.unfixed,
        is_at_risk=is_at_risk,
        kernel_is_harmless=process.workers.kernel_is_harmless,
        unfixed_routes=[route for route in unfixed if is_at_risk and route != MESSAGES],  # upstream lacks that one
        **facts,
    )


def _setup(server: Any, process: Process, per_request: PerRequest) -> Setup:
    upstream, settings, is_applied, workers = (
        Upstream(server),
        process.settings,
        process.hooks.is_applied,
        process.workers,
    )
    args = getattr(upstream.llm, "args", None)
    model_type = getattr(upstream.model_config, "model_type", None)
    name = getattr(args, "model", upstream.model)
    may_be_gpt_oss = upstream.uses_harmony or (model_type == "gpt_oss" if model_type else not name or is_gpt_oss(name))
    backend = _backend(upstream, process, per_request) if may_be_gpt_oss else None
    speculation = getattr(args, "speculative_config", None) if args else True  # with nothing to read, assume the worst
    guard = guard_for(
        process,
        is_at_risk=bool(speculation and may_be_gpt_oss),
        speculation=bool(speculation),
        logprobs_are_fatal=is_one_model(speculation),
    )
    guard.announce()
    recorder = Recorder(Path(settings.capture).expanduser()) if settings.capture and backend else None
    self_test, at_start = _at_start(server, upstream, process)

    def status() -> dict[str, Any]:
        limit = backend and backend.prompt_limit()
        return {
            "hooks": process.hook_report(),
            "kernel": workers.kernel_status(),
            "workers": workers.reports,
            "silent_ranks": workers.silent_ranks,
            "per_request": per_request.to_json(),
            "self_test": self_test.outcome,
            "captures": recorder and {"written": recorder.written, "lost": recorder.lost},
            "context": limit and {"tokens": limit.tokens, "set_by": limit.setting},
        }

    watches = is_applied("other-models") and not upstream.uses_harmony
    return Setup(
        metrics=process.metrics,
        status=status,
        service=Service(backend, _service_settings(process), process.metrics, recorder) if backend else None,
        routes=[route for hook, route in ROUTE_OF_HOOK.items() if backend and is_applied(hook)],
        store=Store() if backend and _may_store(upstream) else None,
        guard=guard,
        watch=Watch(process.metrics, has_parser=bool(getattr(server, "tool_parser", None))) if watches else None,
        joins_prometheus=is_applied("prometheus"),
        at_start=[*at_start, per_request.announce],
    )


def _backend(upstream: Upstream, process: Process, per_request: PerRequest) -> EngineBackend | None:
    """If there can be none, the hooks that need one are reported as unfit, and the guard takes over."""
    if not (wanted := [hook for hook in ROUTE_OF_HOOK if process.hooks.is_applied(hook)]):
        return None
    try:
        if not upstream.uses_harmony:
            raise DoesNotFit("the server does not use Harmony for this model")
        return EngineBackend(upstream, lambda: process.workers.cache_may_be_spoilt, per_request.needs_mark)
    except Exception as error:
        logger.warning("Hooks %s: unfit (%s)", ", ".join(wanted), error, exc_info=not isinstance(error, DoesNotFit))
        process.hooks.states |= dict.fromkeys(wanted, ("unfit", str(error)))
        return None


def _service_settings(process: Process) -> ServiceSettings:
    settings = process.settings
    return ServiceSettings(
        resumes=settings.resumes,
        hold_arguments=settings.hold_arguments,
        loop_limits=None if settings.keep_loops else LOOP_LIMITS,
        reasoning_effort=settings.reasoning_effort,
        shows_earlier_reasoning=process.hooks.is_applied("history"),
        ignores_unknown_fields=process.hooks.is_applied("request-fields"),
    )


def _may_store(upstream: Upstream) -> bool:
    """Upstream's own store is also off with postprocess workers, which are no obstacle to ours."""
    if os.environ.get("TRTLLM_RESPONSES_API_DISABLE_STORE") or upstream.has_several_front_ends:
        return False
    return upstream.stores_responses is not False or bool(upstream.llm.args.num_postprocess_workers)


def _at_start(
    server: Any, upstream: Upstream, process: Process
) -> tuple[SelfTest, list[Callable[[ASGIApp], Awaitable[None]]]]:
    transceiver = getattr(getattr(upstream.llm, "args", None), "cache_transceiver_config", None)
    self_test, actions = SelfTest(), list[Callable[[ASGIApp], Awaitable[None]]]()
    if not upstream.uses_harmony:
        self_test = SelfTest(detail="the model is not served as gpt-oss")
    elif transceiver is not None or getattr(server, "server_role", None) is not None:
        self_test = SelfTest(detail="this server has a disaggregated role")
    elif process.hooks.is_applied("self-test") and process.hooks.is_applied("chat"):
        actions.append(self_test.run)
    elif process.hooks.is_applied("self-test"):
        self_test = SelfTest("failed", "the fix is not in place on /v1/chat/completions")
    # After the self-test, whose request shows whether the engine runs in the server's own process.
    actions.append(lambda _: asyncio.to_thread(process.workers.warn_of_silent_ranks))
    return self_test, actions
