"""Every check, with nothing loaded or started: what `doctor` and `--harmony-dry-run` show."""

import shlex
import sys
from dataclasses import dataclass
from typing import Any

import yaml

from ..base import installed
from ..base.releases import Release
from ..kernel.diagnosis import diagnose_installed
from ..launch.findings import Finding
from ..launch.invocation import Invocation
from ..launch.kernel_decision import KernelDecision, decide_kernel
from ..launch.plan import Plan
from ..launch.preflight import check_start, check_vocabulary
from ..launch.redaction import REMOVED, Redactor
from .rehearsal import Rehearsal, rehearse_in_child

NOT_INSTALLED = Finding(
    "tensorrt-llm",
    "error",
    f"TensorRT-LLM is not installed for {sys.executable}.",
    "Install this package inside NVIDIA's container, nvcr.io/nvidia/tensorrt-llm/release. "
    "To see it work with no GPU, run `trtllm-harmony demo`.",
)


@dataclass
class Examination:
    findings: list[Finding]
    kernel: KernelDecision | None  # None for a model that is not gpt-oss
    plan: Plan | None = None

    @property
    def would_fail(self) -> bool:
        return any(finding.level == "error" for finding in self.findings)

    @property
    def is_unfit(self) -> bool:
        return any(finding.check == "hooks" and finding.level != "ok" for finding in self.findings)

    @property
    def is_sound(self) -> bool:
        return not (self.would_fail or self.is_unfit) and (self.kernel is None or self.kernel.is_right)

    def to_json(self) -> dict[str, Any]:
        return {
            "kernel": self.kernel and self.kernel.diagnosis.to_json(),
            "findings": [finding._asdict() for finding in self.findings],
            "plan": self.plan and self.plan.to_json(),
        }


def examine(invocation: Invocation, *, is_running: bool = False) -> Examination:
    """Runs every check on the invocation.

    With no model, it examines the machine for gpt-oss with Eagle3. With `is_running`, no plan is made, since the
    running server has its own.
    """
    findings, is_installed = check_start(invocation), bool(installed.package_folder())
    is_readable = all(finding.level != "error" for finding in invocation.findings)
    rehearsal = Rehearsal([])
    if invocation.model and is_installed and is_readable and not is_running:
        rehearsal = rehearse_in_child(invocation)
    if plan := rehearsal.plan:
        return Examination([*plan.findings, *findings, *rehearsal.findings], plan.kernel, plan)
    kernel = None
    if not invocation.model or invocation.is_gpt_oss:
        diagnosis = diagnose_installed(invocation.engine_settings if invocation.model else None)
        kernel = decide_kernel(diagnosis, invocation.settings)
    machine = [_release(invocation) if is_installed else NOT_INSTALLED]
    machine += [kernel.finding] if kernel and not is_running else []
    machine += [] if invocation.model else [check_vocabulary(None)]
    return Examination([*machine, *findings, *rehearsal.findings], kernel)


def _release(invocation: Invocation) -> Finding:
    advice = (
        "" if invocation.model else "To see whether this package's patches fit it, give doctor a recipe or a model."
    )
    return Finding("tensorrt-llm", "ok", f"{Release(installed.version())} is installed.", advice)


def described(invocation: Invocation, plan: Plan | None) -> str:
    redactor, given = Redactor(), invocation.settings
    settings = vars(given) | {"skip": sorted(given.skip), "dry_run": None}
    settings |= {"api_key": [REMOVED for _ in given.api_key], "allow_origin": list(given.allow_origin)}
    settings["hold_arguments"] = "all" if given.hold_arguments is None else given.hold_arguments
    settings = {name: value for name, value in settings.items() if value is not False and value not in (None, [])}
    parts = {"options": redactor.value(invocation.options), "settings": settings, "plan": plan and plan.to_json()}
    command = shlex.join(["trtllm-serve", *redactor.command(invocation.arguments)])
    return f"command: {command}\n{yaml.safe_dump(redactor.ours(parts), sort_keys=False)}"
