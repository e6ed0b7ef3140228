"""Makes the plan for a start. `decide` is a pure function: all that it needs to know is in `Circumstances`."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from ..base.catalogue import FEATURES, Conditions, Fit, IfUnfit, fits_of
from ..base.checkpoint import uses_harmony
from ..base.releases import Change, Release
from ..base.speculation import Speculation, setting
from ..kernel.diagnosis import Diagnosis
from ..kernel.gpu import Gpu
from ..serving.guard import refusal_if_unfixed
from .engine_settings import KV_CACHE, SPECULATION, OptionChange, count_ranks, may_reuse_blocks, number
from .findings import Finding
from .kernel_decision import KernelAction, KernelDecision, decide_kernel, finding_of, verdict_of, without_speculation
from .memory import memory_for_the_host, shares_memory
from .orchestrators import why_unreachable
from .plan import Plan, is_on, unfixed_routes
from .sampling import ALLOW_SAMPLING, GREEDY, sampling_facts, should_allow_sampling
from .settings import Settings

_UPGRADE = "Upgrade trtllm-harmony-fix, or use a TensorRT-LLM that it fits."
_TOO_LATE = "rank 0 loads its weights before this package can act"


@dataclasses.dataclass(frozen=True)
class Circumstances:
    settings: Settings
    engine_settings: Any  # the arguments of upstream's LLM
    environment: Mapping[str, str]
    early_conditions: Conditions  # the conditions that were known before the LLM's arguments
    release: Release
    gpu: Gpu | None
    kernel: Diagnosis | None  # None for a model that is not gpt-oss
    incompatibilities: Mapping[str, str]  # for each hook, switch or optional name that does not fit, the reason
    known_options: Collection[str]  # the options of this release, each as `name` or `section.name`
    is_too_late: bool = False  # it is too late to change the LLM's arguments, or to give its workers hooks
    repair_obstacle: str | None = None  # why a trial of the kernel's repair failed in this process
    kernel_check: Mapping[str, Any] | None = None


def decide(given: Circumstances) -> Plan:
    asked = Speculation.of(given.engine_settings)
    kernel = _kernel(given)
    is_turned_off = given.settings.engine == "no-speculation" or _is(kernel, KernelAction.NO_SPECULATION)
    speculation = None if is_turned_off else asked
    hooks = _hooks(given, speculation, kernel)
    if kernel and (lacking := _hooks_missing_for_speculation(hooks, given.settings)):
        reasons = (f"the patch named {name} is not in place ({fit.detail})" for name, fit in lacking.items())
        reason = f"Starting without speculation, which can end the engine, because {' and '.join(reasons)}."
        speculation, kernel = None, without_speculation(kernel.diagnosis, reason, True)
        hooks = _hooks(given, None, kernel) | lacking

    changes = () if given.is_too_late else tuple(_option_changes(given, asked, speculation, kernel))
    sampling = sampling_facts(
        given.engine_settings, speculation, given.release, is_allowed_by_us=ALLOW_SAMPLING in changes
    )
    findings = [*_hook_findings(hooks, given.release), *([kernel.finding] if kernel else [])]
    findings += [finding_of(given.kernel_check)] if given.kernel_check else []
    findings += [Finding("plan", "ok", str(change)) for change in changes if change.option != SPECULATION]
    findings += [GREEDY] if kernel and sampling.is_greedy else []
    findings += _refusals(given, asked, speculation, kernel, hooks)
    has_worker_hooks = any(FEATURES[name].kind == "worker" and is_on(hooks, name) for name in hooks)
    uses_kernel = kernel is not None and kernel.diagnosis.in_use is not False
    return Plan(
        release=given.release,
        is_gpt_oss=kernel is not None,
        uses_harmony=_uses_harmony(given),
        ranks=count_ranks(given.engine_settings),
        speculation=speculation,
        sampling=sampling,
        kernel=kernel,
        kernel_check=given.kernel_check,
        hooks=MappingProxyType(hooks),
        option_changes=changes,
        expects_worker_reports=(kernel is not None or has_worker_hooks) and "worker-entry" not in given.settings.skip,
        needs_right_kernel=uses_kernel and _repairs_engine(given),
        stops_if_damaged=speculation is not None and _repairs_engine(given),
        per_request_obstacle=_per_request_obstacle(given, speculation, hooks) if speculation else None,
        findings=tuple(findings),
    )


def _is(kernel: KernelDecision | None, action: KernelAction) -> bool:
    return kernel is not None and kernel.action is action


def _uses_harmony(given: Circumstances) -> bool:
    return uses_harmony(given.kernel is not None, given.environment)


def _repairs_engine(given: Circumstances) -> bool:
    return given.kernel is not None and given.settings.engine != "stock"


def _fit_if_workers_unreachable(given: Circumstances) -> Fit | None:
    """The state of every worker hook if the server cannot reach the workers. None if it can reach them."""
    unreached = "the hook worker-entry is not in place, so nothing reaches the engine's worker"
    if "worker-entry" in given.settings.skip:
        return Fit("skipped", unreached)
    if given.incompatibilities.keys() & {"worker-entry", "worker-setup"}:
        return Fit("unfit", unreached)
    if given.is_too_late:
        return Fit("unfit", _TOO_LATE)
    problem = why_unreachable(given.engine_settings, given.environment, given.incompatibilities.get("rpc_main_task"))
    return Fit("unfit", problem) if problem else None


def _kernel(given: Circumstances) -> KernelDecision | None:
    if given.kernel is None:
        return None
    if "kernel-repair" in given.settings.skip:
        return decide_kernel(given.kernel, given.settings, "--harmony-skip turns kernel-repair off")
    unreached = _fit_if_workers_unreachable(given)
    obstacle = unreached.detail if unreached else given.incompatibilities.get("kernel-repair", given.repair_obstacle)
    if given.kernel_check and verdict_of(given.kernel_check) is False:
        obstacle = "kernel-check found the edited kernel wrong on this GPU"
    return decide_kernel(given.kernel, given.settings, obstacle)


def _hooks(given: Circumstances, speculation: Speculation | None, kernel: KernelDecision | None) -> dict[str, Fit]:
    engine, settings = given.engine_settings, given.settings
    has_postprocess_workers = number(engine, "num_postprocess_workers", 0) > 0
    answers_responses = _uses_harmony(given) and "responses" not in {*settings.skip, *given.incompatibilities}
    has_no_store = has_postprocess_workers or given.environment.get("TRTLLM_RESPONSES_API_DISABLE_STORE")
    conditions = dataclasses.replace(
        given.early_conditions,
        release=given.release,
        is_gpt_oss=kernel is not None,
        repairs_engine=_repairs_engine(given),
        speculation=speculation,
        edits_kernel=_is(kernel, KernelAction.REPAIR),
        uses_chunked_prefill=bool(setting(engine, "enable_chunked_prefill")),
        reuses_blocks=may_reuse_blocks(engine),
        is_pipeline=number(engine, "pipeline_parallel_size", 1) > 1,
        has_postprocess_workers=has_postprocess_workers,
        shares_memory=shares_memory(given.gpu),
        per_request=settings.per_request and speculation is not None,
        has_several_keys=given.settings.has_several_keys,
        upstream_stores_responses=not (answers_responses or has_no_store),
    )
    hooks = fits_of(conditions, settings.skip, given.incompatibilities)
    if unreached := _fit_if_workers_unreachable(given):
        hooks |= {name: unreached for name in hooks if FEATURES[name].kind == "worker" and is_on(hooks, name)}
    return hooks


def _hooks_missing_for_speculation(hooks: Mapping[str, Fit], settings: Settings) -> dict[str, Fit]:
    """The hooks that speculation needs and that are not applied. One that the user skipped by name does not count."""
    vital = (name for name in hooks if FEATURES[name].if_unfit is IfUnfit.NO_SPECULATION)
    return {name: hooks[name] for name in vital if not is_on(hooks, name) and name not in settings.skip}


def _option_changes(
    given: Circumstances, asked: Speculation | None, speculation: Speculation | None, kernel: KernelDecision | None
) -> Iterator[OptionChange]:
    if asked and not speculation:
        yield OptionChange(SPECULATION, None, kernel.reason if kernel else "--harmony-engine asks for no speculation")
    if not _repairs_engine(given):
        return
    can_be_told = ALLOW_SAMPLING.option in given.known_options
    if can_be_told and should_allow_sampling(given.engine_settings, speculation, given.release):
        yield ALLOW_SAMPLING
    if shares_memory(given.gpu):
        yield from memory_for_the_host(given.engine_settings, given.known_options)


def _hook_findings(hooks: Mapping[str, Fit], release: Release) -> Iterator[Finding]:
    unfit = {name: fit for name, fit in hooks.items() if fit.state == "unfit"}
    for name, fit in unfit.items():
        what = "The switch" if FEATURES[name].kind == "switch" else "The patch"
        yield Finding("hooks", "warning", f"{what} named {name} does not fit {release}: {fit.detail}.", _UPGRADE)
    if not unfit:
        count = sum(is_on(hooks, name) and FEATURES[name].kind != "switch" for name in hooks)
        yield Finding("hooks", "ok", f"All {count} patches that this start uses fit {release}.")


def _refusals(
    given: Circumstances,
    asked: Speculation | None,
    speculation: Speculation | None,
    kernel: KernelDecision | None,
    hooks: Mapping[str, Fit],
) -> Iterator[Finding]:
    if given.is_too_late and asked and not speculation:
        why = f"speculation must be off, and {_TOO_LATE}, so --harmony-engine no-speculation cannot help"
        advice = "Remove speculative_config from the options. A program must call apply() before it builds the LLM."
        yield Finding("kernel", "error", f"The server is not serving, because {why}.", advice)
    if kernel and speculation and (refusal := refusal_if_unfixed(given.settings.unfixed, unfixed_routes(hooks))):
        yield Finding("guard", "error", refusal)
    if not given.settings.has_several_keys:
        return
    if option := _ignores_salts(given):
        yield keys_would_share(f"the cache takes no notice of keys with {option}", "Remove that setting")
    for name, fit in hooks.items():
        if fit.state == "unfit" and FEATURES[name].if_unfit is IfUnfit.STOP_WITH_SEVERAL_KEYS:
            yield keys_would_share(fit.detail, FEATURES[name].remedy)


def keys_would_share(cause: str, remedy: str) -> Finding:
    message = f"The keys would share their cached prompts or stored responses, because {cause}."
    return Finding("keys", "error", message, f"{remedy}, or use one key, and no key file.")


def _ignores_salts(given: Circumstances) -> str | None:
    """The option, if any, with which the engine can reuse cache blocks regardless of their salt."""
    engine = given.engine_settings
    if setting(engine, "kv_connector_config"):
        return "kv_connector_config"
    is_v2 = setting(setting(engine, KV_CACHE), "use_kv_cache_manager_v2") is True
    if is_v2 and may_reuse_blocks(engine) and not given.release.has(Change.SALTS_IN_CACHE_V2):
        return f"use_kv_cache_manager_v2 and enable_block_reuse, before {Change.SALTS_IN_CACHE_V2.since}"
    return None


def _per_request_obstacle(given: Circumstances, speculation: Speculation, hooks: Mapping[str, Fit]) -> str | None:
    if not given.settings.per_request:
        return "the server was not started with --harmony-per-request"
    for name in ("worker-entry", "per-request", "cache-salt"):
        if name in given.settings.skip:
            return f"--harmony-per-request needs the hook {name}, which --harmony-skip turns off"
        if not is_on(hooks, name):
            return f"--harmony-per-request needs the hook {name}, which does not fit ({hooks[name].detail})"
    is_known = speculation.is_one_model and speculation.kind in ("Eagle", "Eagle3", "MTP")
    if not (is_known and setting(given.engine_settings, "backend") in (None, "pytorch")):
        conflict: str | None = "any speculation but one-model Eagle3 or MTP on the pytorch backend"
    else:
        # With these, the first token of a step can itself be a draft, or the count is not all that is kept of a step.
        options = ("use_relaxed_acceptance_for_thinking", "eagle_choices", "use_dynamic_tree")
        config = setting(given.engine_settings, SPECULATION)
        conflict = next((name for name in options if setting(config, name)), None) or _ignores_salts(given)
    return conflict and f"--harmony-per-request does not work with {conflict}"
