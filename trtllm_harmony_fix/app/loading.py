"""Makes the plan just before the weights load, the last cheap moment to change course, and carries it out."""

import contextlib
import logging
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from .. import __version__
from ..base.catalogue import FEATURES, IfUnfit
from ..base.checkpoint import at_revision
from ..launch.engine_settings import make_change
from ..launch.findings import Finding, log_findings
from ..launch.plan import Plan
from ..launch.vocabulary import SET_IT, needs_weights_first, provide_vocabulary
from ..serving.middleware import ROUTE_OF_SWITCH
from ..trtllm.options import raised_after_validation
from ..trtllm.vocabulary import upstream_vocabulary
from .exits import exit_now
from .process import Process
from .survey import plan_before_loading
from .workers import Workers

logger = logging.getLogger(__name__)
_EVERY = 0.25  # seconds
_ADVICE = (
    "Start with --harmony-engine no-speculation, or put the same image, with this package, on every machine. "
    "--harmony-engine stock speculates all the same, and can damage tool calls."
)


@contextlib.contextmanager
def around_loading(process: Process, engine_settings: dict[str, Any]) -> Iterator[None]:
    adopt(process, plan := plan_before_loading(process, engine_settings))
    for change in plan.option_changes:
        make_change(engine_settings, change)
    model = engine_settings["model"], engine_settings.get("revision")
    needs_vocabulary = plan.uses_harmony and any(map(plan.is_on, ROUTE_OF_SWITCH))
    must_wait = needs_vocabulary and needs_weights_first(at_revision(*model))
    if needs_vocabulary and not must_wait:
        _load_vocabulary(at_revision(*model))
    ranks = plan.ranks if plan.expects_worker_reports else 0
    process.workers.give_orders(ranks, plan.hooks_to_apply("worker"), judge_kernel=plan.needs_right_kernel)
    try:
        with _stopping_at_a_bad_report(process, plan):
            yield
    except Exception as error:
        if plan.edits_kernel and raised_after_validation(error):
            logger.error(
                "The engine failed to start with its kernel edited. --harmony-engine no-speculation avoids it."
            )
        raise
    process.workers.wait_for_reports()
    if refusal := _refusal(process.workers, plan, has_loaded=True):
        raise SystemExit(refusal)
    if must_wait:
        _load_vocabulary(at_revision(*model))


def adopt(process: Process, plan: Plan) -> None:
    """Logs the plan, and applies its hooks in this process."""
    process.plan, mode = plan, process.settings.unfixed
    logger.info("trtllm-harmony-fix %s. The guard is in place (--harmony-unfixed %s).", __version__, mode)
    for name, fit in plan.hooks.items():
        if fit.state != "applied":
            logger.warning("Hook %s: %s (%s)", name, fit.state, fit.detail)
        elif FEATURES[name].kind != "worker":  # each rank reports its own
            logger.info("Hook %s: applied (%s)", name, FEATURES[name].target)
    log_findings(finding for finding in plan.findings if finding.check != "hooks" and finding.level != "error")
    stop_if_refused(plan.findings)
    for name in plan.hooks_to_apply("server"):
        if (fit := process.hooks.apply(name)).state != "applied":
            raise SystemExit(f"trtllm-harmony: the hook {name} fits, but could not be installed: {fit.detail}.")


def stop_if_refused(findings: Iterable[Finding]) -> None:
    if errors := [f"{finding.message} {finding.advice}".rstrip() for finding in findings if finding.level == "error"]:
        raise SystemExit(f"trtllm-harmony: {' '.join(errors)}")


def _load_vocabulary(model: str) -> None:
    """Loads the Harmony vocabulary now, so that a problem stops the start.

    Upstream would wait for the first request.
    """
    stop_if_refused([provide_vocabulary(model)])
    try:
        upstream_vocabulary()
    except Exception as error:
        raise SystemExit(f"trtllm-harmony: the vocabulary could not be loaded: {error}. {SET_IT}") from error


@contextlib.contextmanager
def _stopping_at_a_bad_report(process: Process, plan: Plan) -> Iterator[None]:
    """Exits during the load if a worker's report shows that speculation is unsafe.

    The workers report before they load the weights, so a start that will be refused need not wait for the load.
    """
    has_loaded = threading.Event()

    def watch() -> None:
        while not has_loaded.wait(_EVERY):
            if refusal := _refusal(process.workers, plan, has_loaded=False):
                logger.critical("%s", refusal)
                exit_now(1, process.workers.processes.copy().values())

    if process.early_conditions.has_command:  # any other program gets SystemExit after the load, which it can catch
        threading.Thread(target=watch, name="harmony-kernel-reports", daemon=True).start()
    try:
        yield
    finally:
        has_loaded.set()


def _refusal(workers: Workers, plan: Plan, *, has_loaded: bool) -> str | None:
    problem = next(_rank_problems(workers, plan, has_loaded=has_loaded), None)
    return problem and f"trtllm-harmony: not serving, because speculation is on and {problem}. {_ADVICE}"


def _rank_problems(workers: Workers, plan: Plan, *, has_loaded: bool) -> Iterator[str]:
    """The ways in which a rank is not as safe to speculate on as the plan took it to be."""
    for report in (reports := workers.reports):
        rank, hooks = f"rank {report['rank']} on {report['host']}", report["hooks"]
        if report["kernel_is_right"] is False:
            cause = hooks["kernel-repair"]["detail"] if "kernel-repair" in hooks else None
            yield f"{rank} has not repaired its attention kernel ({cause or 'its library is not like the first one'})"
        for name, fit in hooks.items():
            if fit["state"] == "unfit" and FEATURES[name].if_unfit is IfUnfit.NO_SPECULATION:
                yield f"the hook {name} does not fit {rank} ({fit['detail']})"
    is_silence_final = has_loaded or not all(report["is_on_every_rank"] for report in reports)
    if plan.edits_kernel and is_silence_final and (silent := workers.silent_ranks):
        yield f"rank {', '.join(map(str, silent))} has not reported that it repaired its attention kernel"
