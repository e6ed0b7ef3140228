"""Builds the service and the guard for an OpenAIServer, and installs the middleware."""

import logging
import os
from pathlib import Path
from typing import Any

from starlette.middleware import Middleware
from starlette.types import ASGIApp

from ..api.store import Store
from ..base.catalogue import FEATURES, Fit
from ..base.checkpoint import at_revision, is_gpt_oss
from ..base.keys import KeyRing
from ..base.speculation import setting
from ..hooks.in_server import port
from ..launch.decide import keys_would_share
from ..launch.engine_settings import number
from ..launch.plan import Plan, is_on, unfixed_routes
from ..launch.settings import Settings
from ..serving.access import KeyCheck, OriginCheck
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
from ..serving.turn_queue import TurnQueue
from ..trtllm.backend import EngineBackend
from ..trtllm.draftless import IS_DRAFTLESS
from ..trtllm.facts import engine_facts, engine_settings_of
from ..trtllm.lookup import DoesNotFit, Upstream
from ..turn.repetition import LOOP_LIMITS
from .exits import exit_now
from .loading import adopt, stop_if_refused
from .per_request import PerRequest
from .process import Process
from .survey import plan_without_llm_hook
from .watchdog import Watchdog
from .workers import Workers

logger = logging.getLogger(__name__)


def add_middleware(process: Process, keys: KeyRing, server: Upstream) -> None:
    if problem := server.incompatibility("middleware"):
        raise SystemExit(f"trtllm-harmony: the guard cannot be installed, because {problem}.")
    settings, workers, metrics = process.settings, process.workers, process.metrics
    plan = _plan_for(server, process)
    facts = engine_facts(server, plan, workers.engines.get(0, {}))
    queue = TurnQueue(_slots(facts, engine_settings_of(server)))
    health = EngineHealth(on_end=queue.let_all_in)
    if plan.is_gpt_oss and (limit := facts.prompt_limit()):
        logger.info("%s", _capacity(limit, facts, is_from_worker=0 in workers.engines))
    is_pipeline = number(engine_settings_of(server), "pipeline_parallel_size", 1) > 1
    per_request = PerRequest(plan, workers, is_asked_for=settings.per_request, is_pipeline=is_pipeline)
    backend, fits = None, dict(plan.hooks)
    if plan.is_gpt_oss and (switches := [switch for switch in ROUTE_OF_SWITCH if plan.is_on(switch)]):
        try:
            backend = EngineBackend(server, facts, health, per_request.needs_salt)
        except Exception as error:  # the guard takes over
            is_ours = not isinstance(error, DoesNotFit)
            logger.warning("Hooks %s: unfit (%s)", ", ".join(switches), error, exc_info=is_ours)
            fits |= dict.fromkeys(switches, Fit("unfit", str(error)))
            _separate_upstreams_store(server, process)
    guarded, unfixed = (facts, unfixed_routes(fits)) if plan.is_gpt_oss else (None, [])
    encode = backend.vocabulary.encode if backend else None
    guard = Guard(settings.unfixed, bool(facts.speculation), guarded, unfixed, encode)
    guard.announce()
    watchdog = Watchdog(health, workers, server.is_running, settings.stall_seconds) if plan.is_gpt_oss else None
    recorder = Recorder(Path(settings.capture).expanduser()) if settings.capture and backend else None
    self_test = _self_test(server, plan, facts, fits)
    read_ahead = ReadAhead(metrics) if backend and _can_read_ahead(plan, facts) else None

    def status() -> dict[str, Any]:
        return {
            "plan": plan.to_json(),
            "hooks": _hook_states(fits, workers),
            **facts.to_json(),
            "workers": workers.reports,
            "silent_ranks": workers.silent_ranks,
            "per_request": per_request.to_json(),
            "self_test": self_test.outcome,
            "reads_ahead": bool(read_ahead and read_ahead.is_on),
            "key_file_problem": keys.problem,
            "captures": recorder and {"written": recorder.written, "lost": recorder.lost},
        }

    async def run_self_test(app: ASGIApp) -> None:
        await self_test.run(app)
        if self_test.refusal:
            logger.critical("Not serving, because %s", self_test.refusal)
            exit_now(1, workers.process_tree)

    watches = plan.is_on("other-models") and not plan.is_gpt_oss
    rules = _service_settings(settings, plan)
    setup = Setup(
        metrics=metrics,
        status=status,
        service=Service(backend, rules, metrics, recorder, read_ahead, queue) if backend else None,
        routes=[route for switch, route in ROUTE_OF_SWITCH.items() if backend and plan.is_on(switch)],
        store=_store(server, facts) if backend else None,
        guard=guard,
        health=health,
        queue=queue,
        watch=LostCallWatch(metrics, has_parser=bool(server.tool_parser)) if watches else None,
        joins_prometheus=plan.is_on("prometheus"),
        at_shutdown=[part.stop for part in (watchdog, read_ahead) if part],
        after_shutdown=[watchdog.cancel_deadline] if watchdog else [],
        at_start=[*([watchdog.start] if watchdog else []), run_self_test, per_request.announce],
    )
    # Innermost, so that upstream's middleware and the user's own, such as authentication, still run first.
    server.middleware.append(Middleware(HarmonyMiddleware, setup=setup))
    server.middleware.append(Middleware(SpeculationField, per_request.needs_salt, IS_DRAFTLESS))
    # Outermost. The origin comes first: a browser's preflight has no key, and its page must be able to read a 401.
    key_check = [Middleware(KeyCheck, keys)] if settings.has_keys else []
    server.middleware[:0] = [Middleware(OriginCheck, settings.allow_origin), *key_check]
    port.before_listening()


def _plan_for(server: Upstream, process: Process) -> Plan:
    """The plan for this server.

    A new one is made if the LLM was built before the hooks were in place, or if the first plan was wrong about whether
    the model is gpt-oss.
    """
    model_is_gpt_oss = _may_be_gpt_oss(server)
    if process.plan and process.plan.is_gpt_oss == model_is_gpt_oss:
        return process.plan
    adopt(process, plan := plan_without_llm_hook(process, engine_settings_of(server), model_is_gpt_oss))
    return plan


def _slots(facts: EngineFacts, engine_settings: Any) -> int | None:
    """How many sequences the engine can run at once. With attention data parallelism, each rank has its own batch."""
    has_own_batches = setting(engine_settings, "enable_attention_dp")
    batches = number(engine_settings, "tensor_parallel_size", 1) if has_own_batches else 1
    return facts.batch_size and int(facts.batch_size * batches)


def _hook_states(fits: dict[str, Fit], workers: Workers) -> list[dict[str, Any]]:
    """The status of each hook that can be skipped.

    A worker's hook counts as applied only if every rank that reports says so.
    """
    states = {name: fit._asdict() for name, fit in fits.items() if FEATURES[name].can_be_skipped}
    for report in workers.reports:
        for name in (name for name in states if FEATURES[name].kind == "worker" and states[name]["state"] == "applied"):
            states[name] = {**report["hooks"].get(name, {"state": "unfit", "detail": "a rank lacks this package"})}
    shown = ("name", "kind", "target", "reason", "link", "removal")
    return [{key: getattr(FEATURES[name], key) for key in shown} | state for name, state in states.items()]


def _capacity(limit: PromptLimit, facts: EngineFacts, *, is_from_worker: bool) -> str:
    said = f"A conversation can have {limit.tokens} tokens, set by the {limit.setting}."
    if cache_tokens := facts.cache_tokens:
        count = max(cache_tokens // (facts.context or limit).tokens, 1)  # the engine keeps room for each reply too
        said += f" The KV cache holds {cache_tokens} tokens: {count} full conversation{'s' * (count > 1)} at a time."
    return said if is_from_worker else f"{said} No worker has reported, so the KV cache may allow fewer."


def _may_be_gpt_oss(server: Upstream) -> bool:
    if server.uses_harmony:
        return True
    if model_type := getattr(server.model_config, "model_type", None):
        return bool(model_type == "gpt_oss")
    name = getattr(args := getattr(server.llm, "args", None), "model", server.model)
    return not name or is_gpt_oss(at_revision(name, getattr(args, "revision", None)))


def _store(server: Upstream, facts: EngineFacts) -> Store | None:
    if os.environ.get("TRTLLM_RESPONSES_API_DISABLE_STORE") or facts.front_ends > 1:
        return None
    # Upstream's own store is also off with postprocess workers, which are no obstacle to ours.
    if server.stores_responses is False and not server.llm.args.num_postprocess_workers:
        return None
    return Store()


def _separate_upstreams_store(server: Upstream, process: Process) -> None:
    """Keeps each API key's responses apart in upstream's store.

    This is needed when /v1/responses falls to upstream, although the plan was that we answer it.
    """
    if server.stores_responses is not False:
        fit = process.hooks.apply("response-store")
        if fit.state == "unfit" and process.settings.has_several_keys:
            stop_if_refused([keys_would_share(fit.detail, FEATURES["response-store"].remedy)])


def _service_settings(settings: Settings, plan: Plan) -> ServiceSettings:
    return ServiceSettings(
        resumes=settings.resumes,
        hold_arguments=settings.hold_arguments,
        loop_limits=None if settings.keep_loops else LOOP_LIMITS,
        reasoning_effort=settings.reasoning_effort,
        remembers_reasoning=plan.is_on("remember-reasoning"),
    )


def _can_read_ahead(plan: Plan, facts: EngineFacts) -> bool:
    """Reading ahead needs a cache that reuses blocks, and a server that sees all of the engine's requests.

    One of several front ends, or a disaggregated server, cannot know that no request is running.
    """
    is_alone = not facts.is_disaggregated and facts.front_ends == 1
    return bool(plan.is_on("read-ahead") and facts.reuses_blocks and is_alone)


def _self_test(server: Upstream, plan: Plan, facts: EngineFacts, fits: dict[str, Fit]) -> SelfTest:
    if not server.uses_harmony:
        return SelfTest("skipped", "the model is not served as gpt-oss")
    if facts.is_disaggregated:
        return SelfTest("skipped", "this server has a disaggregated role")
    if not plan.is_on("self-test"):
        return SelfTest("skipped", "--harmony-skip")
    if not is_on(fits, "chat"):
        return SelfTest("failed", "the fix is not in place on /v1/chat/completions")
    return SelfTest(stops_if_damaged=plan.stops_if_damaged)
