"""What happens just before the weights load, which is the last cheap moment to speak up or to stop."""

import dataclasses
import logging
import math
from typing import Any

from ..base.checkpoint import is_gpt_oss, is_served_with_harmony
from ..hooks import kernel_repair
from ..kernel import scan
from ..kernel.diagnosis import diagnose
from ..kernel.gpu import first_gpu
from ..launch.kernel_decision import KernelAction, decide
from ..launch.vocabulary import SET_IT, provide_vocabulary
from ..serving.middleware import ROUTE_OF_SWITCH
from ..trtllm.vocabulary import upstream_vocabulary
from .process import Process

logger = logging.getLogger(__name__)
_PARALLELISM = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")


def load_vocabulary(process: Process, model: Any) -> None:
    """Upstream would load it at the first request."""
    if not is_served_with_harmony(model) or not any(map(process.is_on, ROUTE_OF_SWITCH)):
        return
    if (finding := provide_vocabulary(model)).level == "error":
        raise SystemExit(f"trtllm-harmony: {finding.message} {finding.advice}")
    try:
        upstream_vocabulary()
    except Exception as error:
        raise SystemExit(f"trtllm-harmony: the vocabulary could not be loaded: {error}. {SET_IT}") from error


def prepare_engine(process: Process, engine_settings: dict[str, Any]) -> bool:
    """It may take speculation out of the settings. True if gpt-oss is going to speculate."""
    settings, is_ours = process.settings, is_gpt_oss(engine_settings["model"])
    action = KernelAction.NO_SPECULATION if settings.engine == "no-speculation" else KernelAction.NONE
    if is_ours:
        try:
            action = _judge_kernel(process, engine_settings)
        except Exception:
            logger.exception("The kernel could not be checked, and is left as it is.")
        process.workers.action = action
    if action is KernelAction.NO_SPECULATION:
        engine_settings.pop("speculative_config", None)
    speculates = bool(engine_settings.get("speculative_config"))
    is_wanted = {
        "kernel-repair": action is KernelAction.REPAIR,
        "sampler-audit": is_ours and settings.engine != "stock",
        "per-request": settings.per_request,
    }
    hooks = [name for name, wanted in is_wanted.items() if wanted and speculates and name not in settings.skip]
    ranks = math.prod(int(engine_settings.get(key) or 1) for key in _PARALLELISM)  # YAML may have quoted them
    process.workers.give_orders(ranks, [] if "worker-entry" in settings.skip else hooks)
    return is_ours and speculates


def _judge_kernel(process: Process, engine_settings: dict[str, Any]) -> KernelAction:
    diagnosis = diagnose(scan.installed_libraries(), first_gpu(), engine_settings)
    if diagnosis.is_defective and not diagnosis.obstacle and not process.is_on("worker-entry"):
        obstacle = "the hook worker-entry is not in place, so nothing reaches the engine's worker"
        diagnosis = dataclasses.replace(diagnosis, obstacle=obstacle)
    if decide(diagnosis, process.settings).action is KernelAction.REPAIR:
        diagnosis = dataclasses.replace(diagnosis, obstacle=kernel_repair.obstacle_here())
    action, reason, is_warning = decide(diagnosis, process.settings)
    logger.log(logging.WARNING if is_warning else logging.INFO, "%s", reason)
    if action is KernelAction.NO_SPECULATION:
        diagnosis = dataclasses.replace(diagnosis, in_use=False, in_use_reason="speculation was turned off")
    process.workers.diagnosis = diagnosis
    return action
