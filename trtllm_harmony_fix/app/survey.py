"""Gathers what the plan is decided from. A start, `doctor` and a dry run all get their plan here."""

import dataclasses
import logging
import os
from typing import Any

from ..base import installed
from ..base.catalogue import FEATURES
from ..base.checkpoint import at_revision, is_gpt_oss
from ..base.child import NoAnswer, call_in_child
from ..base.releases import Release
from ..hooks.in_worker import kernel_repair
from ..kernel.check.on_gpu import installed_kernel_check
from ..kernel.check.result import NotChecked
from ..kernel.diagnosis import diagnose_installed
from ..kernel.gpu import first_gpu
from ..launch.decide import Circumstances, decide
from ..launch.download import fetch_config
from ..launch.plan import Plan
from ..trtllm.lookup import incompatibility
from ..trtllm.options import option_names
from .process import Process

logger = logging.getLogger(__name__)
KERNEL_CHECK_SECONDS = 180


def plan_before_loading(process: Process, engine_settings: dict[str, Any]) -> Plan:
    model, revision = engine_settings["model"], engine_settings.get("revision")
    fetch_config(model, revision)
    given = _survey(process, engine_settings, is_gpt_oss(at_revision(model, revision)))
    if not (plan := decide(given)).edits_kernel:
        return plan
    # The edit is tried only where it would be made, since the trial takes the GPU for a while.
    if obstacle := kernel_repair.obstacle_here():
        return decide(dataclasses.replace(given, repair_obstacle=obstacle))
    return decide(dataclasses.replace(given, kernel_check=_check_kernel()))


def plan_without_llm_hook(process: Process, engine_settings: Any, model_is_gpt_oss: bool) -> Plan:
    """The plan for an LLM that is built without the hook `llm`, so that its options and workers cannot be changed."""
    return decide(dataclasses.replace(_survey(process, engine_settings, model_is_gpt_oss), is_too_late=True))


def _survey(process: Process, engine_settings: Any, model_is_gpt_oss: bool) -> Circumstances:
    # The launcher sets TRTLLM_HARMONY=1, so the plan that `doctor` makes must assume it too.
    environment = {**os.environ, "TRTLLM_HARMONY": "1"} if process.invocation.line else dict(os.environ)
    problems = {name: incompatibility(feature.needs) for name, feature in FEATURES.items() if not feature.is_early}
    problems["rpc_main_task"] = incompatibility(["rpc_main_task"])
    return Circumstances(
        settings=process.settings,
        engine_settings=engine_settings,
        environment=environment,
        early_conditions=process.early_conditions,
        release=Release(installed.version()),
        gpu=first_gpu(),
        kernel=diagnose_installed(engine_settings) if model_is_gpt_oss else None,
        incompatibilities={name: problem for name, problem in problems.items() if problem}
        | process.hooks.incompatibilities,
        known_options=option_names(),
    )


def _check_kernel() -> dict[str, Any]:
    """Checks the kernel's edit on the GPU.

    The check runs in a child, because a wrong kernel can hang or spoil the CUDA context of its process.
    """
    logger.info("Checking the kernel's edit on this GPU.")
    try:
        return call_in_child(installed_kernel_check, seconds=KERNEL_CHECK_SECONDS)
    except NoAnswer as error:
        return NotChecked(f"the check {error}").to_json()
