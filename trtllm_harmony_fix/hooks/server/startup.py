"""What happens just before the weights load, which is the last cheap moment to speak up or to stop."""

import dataclasses
import functools
import logging
import math
from typing import Any

from ...base.catalogue import HOOKS, Hook
from ...base.checkpoint import is_gpt_oss, is_served_with_harmony, local_folder, missing_weights
from ...kernel import scan
from ...kernel.diagnosis import diagnose
from ...kernel.gpu import first_gpu
from ...launch.kernel_decision import Action, decide
from ...launch.vocabulary import SET_IT, provide_vocabulary
from ...serving.middleware import ROUTE_OF_HOOK
from ..patcher import DoesNotFit, Patcher, find, require
from ..worker import kernel_repair
from . import worker_entry
from .openai_server import guard_for
from .process import Process
from .vocabulary import upstream_vocabulary

logger = logging.getLogger(__name__)
_PARALLELISM = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")


def install(patcher: Patcher, process: Process) -> None:
    try:
        require(["llmapi.llm:BaseLLM.__init__(model)"])
    except DoesNotFit as error:
        if process.settings.engine == "no-speculation":
            raise SystemExit(
                f"trtllm-harmony: cannot turn speculation off: {error}. Remove it from the YAML."
            ) from error
        process.announce()
        logger.warning("The kernel cannot be checked or repaired: %s. The guard acts once the weights load.", error)
        return
    base = find("tensorrt_llm.llmapi.llm", "BaseLLM")
    original = base.__init__
    positional = list(original.__code__.co_varnames[2 : original.__code__.co_argcount])

    @functools.wraps(original)
    def __init__(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        process.announce()
        has_vocabulary = _ready_vocabulary(process, model, may_wait=True)
        action = _prepare_engine(process, model, dict(zip(positional, args, strict=False)) | kwargs)
        if action is Action.NO_SPECULATION:
            kwargs.pop("speculative_config", None)
        try:
            original(self, model, *args, **kwargs)
        except Exception:
            if action is Action.REPAIR:
                logger.error("The engine failed to start with its kernel edited. %s", kernel_repair.UNVERIFIED)
            raise
        if not has_vocabulary:
            _ready_vocabulary(process, model, may_wait=False)

    patcher.replace(base, "__init__", __init__)


def _ready_vocabulary(process: Process, model: Any, *, may_wait: bool) -> bool:
    """Upstream would load it at the first request. False if it must wait for the checkpoint's download."""
    if not is_served_with_harmony(model) or not any(map(process.hooks.is_applied, ROUTE_OF_HOOK)):
        return True
    if (finding := provide_vocabulary(model)).level == "error":
        raise SystemExit(f"trtllm-harmony: {finding.message} {finding.advice}")
    if finding.level != "ok" and may_wait and (not (folder := local_folder(model)) or missing_weights(folder)):
        return False
    try:
        upstream_vocabulary()
    except Exception as error:
        raise SystemExit(f"trtllm-harmony: the vocabulary could not be loaded: {error}. {SET_IT}") from error
    return True


def _prepare_engine(process: Process, model: Any, engine_settings: dict[str, Any]) -> Action:
    worker_entry.publish(None)
    speculates = bool(engine_settings.get("speculative_config"))
    is_ours = is_gpt_oss(model)
    action = unchecked = Action.NO_SPECULATION if process.settings.engine == "no-speculation" else Action.NONE
    try:
        if is_ours:
            action = _decide(process, engine_settings)
        if speculates and action is not Action.NO_SPECULATION:
            _plan_workers(process, _worker_hooks(process, action, is_ours=is_ours), engine_settings)
    except Exception:
        logger.exception("The kernel could not be checked, and is left as it is.")
        action = unchecked
    if not is_ours:
        return action
    process.workers.action = action.value
    if speculates and action is not Action.NO_SPECULATION:
        guard_for(process).announce()
    return action


def _decide(process: Process, engine_settings: dict[str, Any]) -> Action:
    diagnosis = diagnose(scan.installed_libraries(), first_gpu(), engine_settings)
    if diagnosis.is_defective and not diagnosis.obstacle and not process.hooks.is_applied("worker-entry"):
        obstacle = "the hook worker-entry is not in place, so nothing reaches the engine's worker"
        diagnosis = dataclasses.replace(diagnosis, obstacle=obstacle)
    if decide(diagnosis, process.settings).action is Action.REPAIR:
        diagnosis = dataclasses.replace(diagnosis, obstacle=kernel_repair.obstacle_here())
    action, reason, is_warning = decide(diagnosis, process.settings)
    logger.log(logging.WARNING if is_warning else logging.INFO, "%s", reason)
    if action is Action.NO_SPECULATION:
        diagnosis = dataclasses.replace(diagnosis, in_use=False, in_use_reason="speculation was turned off")
    process.workers.diagnosis = diagnosis
    return action


def _worker_hooks(process: Process, action: Action, *, is_ours: bool) -> list[Hook]:
    settings = process.settings
    is_wanted = {
        "kernel-repair": action is Action.REPAIR,
        "sampler-audit": is_ours and settings.engine != "stock",
        "per-request": settings.per_request,
    }
    return [hook for hook in HOOKS if hook.in_worker and is_wanted[hook.name] and hook.name not in settings.skip]


def _plan_workers(process: Process, hooks: list[Hook], engine_settings: dict[str, Any]) -> None:
    # An embedding program may run the sampler in this process, by no entry point of ours.
    process.hooks.apply([hook for hook in hooks if hook.name == "sampler-audit"], skip=())
    if hooks and "worker-entry" not in process.settings.skip:
        ranks = math.prod(engine_settings.get(key) or 1 for key in _PARALLELISM)
        worker_entry.publish(process.workers.expect(ranks, [hook.name for hook in hooks]))
