"""Builds the service and the guard for an OpenAIServer, and installs the middleware."""

import logging
from pathlib import Path
from typing import Any

from starlette.middleware import Middleware
from starlette.types import ASGIApp

from ..base.checkpoint import at_revision, is_gpt_oss
from ..hooks import port
from ..serving.access import KeyCheck, OriginCheck
from ..serving.asgi import RESPONSES
from ..serving.backend import PromptLimit
from ..serving.facts import EngineFacts
from ..serving.guard import Guard
from ..serving.health import EngineHealth
from ..serving.middleware import ROUTE_OF_SWITCH, HarmonyMiddleware, Setup
from ..serving.other_models import LostCallWatch
from ..serving.read_ahead import ReadAhead
from ..serving.recorder import Recorder
from ..serving.self_test import SelfTest
from ..serving.service import Service, ServiceSettings
from ..serving.speculation_field import SpeculationField
from ..trtllm.backend import EngineBackend
from ..trtllm.draftless import IS_DRAFTLESS
from ..trtllm.facts import engine_facts, engine_settings_of
from ..trtllm.lookup import DoesNotFit, Upstream
from ..turn.repetition import LOOP_LIMITS
from .engine import confirm_kernel, kernel_status
from .examination import GREEDY
from .exits import exit_now
from .owners import our_store, separate_caches, separate_upstreams_store
from .per_request import PerRequest
from .process import Process
from .watchdog import Watchdog

logger = logging.getLogger(__name__)


def add_middleware(process: Process, server: Upstream) -> None:
    if problem := server.misfit("middleware"):
        raise SystemExit(f"trtllm-harmony: the guard cannot be installed, because {problem}.")
    settings, workers, metrics = process.settings, process.workers, process.metrics
    may_be_gpt_oss = _may_be_gpt_oss(server)
    facts, health = _facts(server, process, may_be_gpt_oss=may_be_gpt_oss), EngineHealth()
    per_request = PerRequest(engine_settings_of(server), facts.speculation, process)
    backend = _backend(server, process, facts, health, per_request) if may_be_gpt_oss else None
    guarded, unfixed_routes = (facts, process.unfixed_routes) if may_be_gpt_oss else (None, [])
    encode = backend.vocabulary.encode if backend else None
    guard = Guard(settings.unfixed, bool(facts.speculation), guarded, unfixed_routes, encode)
    guard.announce()
    watchdog = Watchdog(health, workers, server.is_running, settings.stall_seconds) if may_be_gpt_oss else None
    recorder = Recorder(Path(settings.capture).expanduser()) if settings.capture and backend else None
    self_test = _self_test(server, process, facts)
    read_ahead = ReadAhead(metrics) if backend and _can_read_ahead(process, facts) else None

    def status() -> dict[str, Any]:
        return {
            "hooks": process.report(),
            **facts.to_json(),
            "workers": workers.reports,
            "silent_ranks": workers.silent_ranks,
            "per_request": per_request.to_json(),
            "self_test": self_test.outcome,
            "reads_ahead": bool(read_ahead and read_ahead.is_on),
            "captures": recorder and {"written": recorder.written, "lost": recorder.lost},
        }

    async def run_self_test(app: ASGIApp) -> None:
        await self_test.run(app)
        if self_test.engine_failed:
            logger.critical("Not serving, because the engine failed the self-test. Its error is above.")
            exit_now(1, workers.family)

    watches = process.is_on("other-models") and not may_be_gpt_oss
    setup = Setup(
        metrics=metrics,
        status=status,
        service=Service(backend, _service_settings(process), metrics, recorder, read_ahead) if backend else None,
        routes=[route for switch, route in ROUTE_OF_SWITCH.items() if backend and process.is_on(switch)],
        store=our_store(server, process, facts) if backend else None,
        guard=guard,
        health=health,
        watch=LostCallWatch(metrics, has_parser=bool(server.tool_parser)) if watches else None,
        joins_prometheus=process.is_on("prometheus"),
        at_shutdown=[part.stop for part in (watchdog, read_ahead) if part],
        after_shutdown=[watchdog.cancel_deadline] if watchdog else [],
        at_start=[*([watchdog.start] if watchdog else []), run_self_test, per_request.announce],
    )
    # Innermost, so that upstream's middleware and the user's own, such as authentication, still run first.
    server.middleware.append(Middleware(HarmonyMiddleware, setup=setup))
    server.middleware.append(Middleware(SpeculationField, per_request.needs_salt, IS_DRAFTLESS))
    # Outermost. The origin comes first: a browser's preflight has no key, and its page must be able to read a 401.
    key_check = [Middleware(KeyCheck, settings.api_key)] if settings.api_key else []
    server.middleware[:0] = [Middleware(OriginCheck, settings.allow_origin), *key_check]
    separate_caches(server, process)
    if RESPONSES not in setup.routes:
        separate_upstreams_store(server, process)
    if per_request.is_wanted:
        process.apply("cache-salt")
    port.before_listening()


def _facts(server: Upstream, process: Process, *, may_be_gpt_oss: bool) -> EngineFacts:
    kernel_is_right = may_be_gpt_oss and confirm_kernel(process, engine_settings_of(server))
    figures = process.workers.engines.get(0, {})
    facts = engine_facts(server, figures, kernel_status(process), kernel_is_right=kernel_is_right)
    if may_be_gpt_oss and facts.context:
        logger.info("%s", _capacity(facts.context, facts.cache_tokens, is_from_worker=bool(figures)))
    if may_be_gpt_oss and facts.sampling.is_greedy:
        logger.warning("%s %s", GREEDY.message, GREEDY.advice)
    return facts


def _capacity(context: PromptLimit, cache_tokens: int | None, *, is_from_worker: bool) -> str:
    said = f"A conversation can have {context.tokens} tokens, set by the {context.setting}."
    if cache_tokens:
        count = max(cache_tokens // context.tokens, 1)
        said += f" The KV cache holds {cache_tokens} tokens: {count} full conversation{'s' * (count > 1)} at a time."
    return said if is_from_worker else f"{said} No worker has reported, so the KV cache may allow fewer."


def _may_be_gpt_oss(server: Upstream) -> bool:
    if server.uses_harmony:
        return True
    if model_type := getattr(server.model_config, "model_type", None):
        return bool(model_type == "gpt_oss")
    name = getattr(args := getattr(server.llm, "args", None), "model", server.model)
    return not name or is_gpt_oss(at_revision(name, getattr(args, "revision", None)))


def _backend(
    server: Upstream, process: Process, facts: EngineFacts, health: EngineHealth, per_request: PerRequest
) -> EngineBackend | None:
    """If there can be none, the routes are reported as unfit, and the guard takes over."""
    if not (routes := [switch for switch in ROUTE_OF_SWITCH if process.is_on(switch)]):
        return None
    try:
        if not server.uses_harmony:
            raise DoesNotFit("the server does not use Harmony for this model")
        return EngineBackend(server, facts, health, per_request.needs_salt)
    except Exception as error:
        logger.warning("Hooks %s: unfit (%s)", ", ".join(routes), error, exc_info=not isinstance(error, DoesNotFit))
        process.late_misfits |= dict.fromkeys(routes, str(error))
        return None


def _service_settings(process: Process) -> ServiceSettings:
    settings = process.settings
    return ServiceSettings(
        resumes=settings.resumes,
        hold_arguments=settings.hold_arguments,
        loop_limits=None if settings.keep_loops else LOOP_LIMITS,
        reasoning_effort=settings.reasoning_effort,
        remembers_reasoning=process.is_on("remember-reasoning"),
    )


def _can_read_ahead(process: Process, facts: EngineFacts) -> bool:
    """One of several front ends cannot know that no request is running."""
    is_alone = not facts.is_disaggregated and facts.front_ends == 1
    return bool(process.is_on("read-ahead") and facts.reuses_blocks and is_alone)


def _self_test(server: Upstream, process: Process, facts: EngineFacts) -> SelfTest:
    if not server.uses_harmony:
        return SelfTest("skipped", "the model is not served as gpt-oss")
    if facts.is_disaggregated:
        return SelfTest("skipped", "this server has a disaggregated role")
    if not process.is_on("self-test"):
        return SelfTest("skipped", "--harmony-skip")
    if not process.is_on("chat"):
        return SelfTest("failed", "the fix is not in place on /v1/chat/completions")
    return SelfTest()
