"""Every check, with nothing loaded or started: what `doctor` and `--harmony-dry-run` show."""

import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import yaml

from ..base import installed
from ..base.catalogue import HOOKS, SKIPPABLE
from ..base.checkpoint import is_gpt_oss
from ..kernel.diagnosis import Diagnosis, diagnose_installed
from ..launch.findings import Finding
from ..launch.kernel_decision import KernelAction, decide
from ..launch.plan import Plan
from ..launch.preflight import check_start, check_vocabulary, kernel_findings
from ..launch.redaction import REMOVED, Redactor
from ..launch.settings import Settings
from ..trtllm.lookup import find_in_source, misfit
from ..trtllm.sampling import sampling_facts, told_to_sample
from .orchestrators import why_unreachable
from .validation import validate

# A start that uses one of these says if it does not fit.
_SELDOM_USED = ("download", "per-request", "finish-prefill", "step-budget", "postprocess-errors", "port")
GREEDY = Finding(
    "sampling",
    "warning",
    "With this speculation the likeliest word always wins: a request's temperature and top_p do nothing.",
    "If you need sampling, use --harmony-engine no-speculation.",
)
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
    kernel: Diagnosis

    @property
    def would_fail(self) -> bool:
        return any(finding.level == "error" for finding in self.findings)

    @property
    def is_unfit(self) -> bool:
        return any(finding.check == "hooks" and finding.level != "ok" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {"kernel": self.kernel.to_json(), "findings": [finding._asdict() for finding in self.findings]}


def examine(plan: Plan, *, is_running: bool = False) -> Examination:
    """With no model, it examines the machine for gpt-oss with Eagle3. A running server's options need no judging."""
    model = plan.checkpoint
    kernel = diagnose_installed(plan.engine_settings if model else None)
    if model and decide(kernel, plan.settings).action is KernelAction.REPAIR:
        has_entry = "worker-entry" not in plan.settings.skip
        kernel = replace(kernel, obstacle=why_unreachable(plan.engine_settings, find_in_source, has_entry=has_entry))
    findings = list(check_hooks(plan.settings))
    if not model or is_gpt_oss(model):
        findings += kernel_findings(kernel, plan.settings)
    findings += check_start(plan)
    if model and is_gpt_oss(model) and decide(kernel, plan.settings).action is not KernelAction.NO_SPECULATION:
        findings += _check_sampling(plan)
    if not model:
        findings.append(check_vocabulary(None))
    elif installed.package_folder() and not is_running and all(finding.level != "error" for finding in plan.findings):
        findings += validate(plan)
    return Examination(findings, kernel)


def _check_sampling(plan: Plan) -> Iterator[Finding]:
    engine_settings = plan.engine_settings
    if plan.settings.engine != "stock":
        engine_settings["speculative_config"] = told_to_sample(engine_settings)
    if installed.package_folder() and sampling_facts(engine_settings).is_greedy:
        yield GREEDY


def check_hooks(settings: Settings) -> Iterator[Finding]:
    if not installed.package_folder():
        yield NOT_INSTALLED
        return
    release = f"TensorRT-LLM {installed.version() or '(version unknown)'}"
    if problem := misfit(HOOKS["server"].needs, find_in_source):
        message = f"This package cannot protect {release}, whose code has changed too much: {problem}."
        yield Finding("hooks", "error", message, "Upgrade trtllm-harmony-fix.")
        return
    wanted = [hook for hook in SKIPPABLE if hook.name not in settings.skip and hook.name not in _SELDOM_USED]
    unfit = {hook.name: problem for hook in wanted if (problem := misfit(hook.needs, find_in_source))}
    for name, problem in unfit.items():
        advice = "Upgrade trtllm-harmony-fix, or serve without speculation."
        yield Finding("hooks", "warning", f"The patch named {name} does not fit {release}: {problem}.", advice)
    if not unfit:
        yield Finding("hooks", "ok", f"All {len(wanted)} of this package's patches fit {release}.")


def described(plan: Plan) -> str:
    redactor = Redactor()
    settings = vars(plan.settings) | {"skip": sorted(plan.settings.skip), "dry_run": None}
    settings |= {"api_key": [REMOVED for _ in plan.settings.api_key], "allow_origin": list(plan.settings.allow_origin)}
    settings["hold_arguments"] = "all" if plan.settings.hold_arguments is None else plan.settings.hold_arguments
    settings = {name: value for name, value in settings.items() if value is not False and value not in (None, [])}
    parts = redactor.ours({"options": redactor.value(plan.options), "settings": settings})
    command = shlex.join(["trtllm-serve", *redactor.command(plan.arguments)])
    return f"command: {command}\n{yaml.safe_dump(parts, sort_keys=False)}"
