"""Every check, with nothing imported or started: what `doctor` and `--harmony-dry-run` show."""

import shlex
from dataclasses import dataclass
from typing import Any

import yaml

from ..base.checkpoint import is_gpt_oss
from ..kernel import scan
from ..kernel.diagnosis import Diagnosis, diagnose
from ..kernel.gpu import first_gpu
from .findings import Finding
from .plan import Plan
from .preflight import check_hooks, check_start, check_vocabulary, kernel_findings
from .redaction import Redactor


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


def examine(plan: Plan) -> Examination:
    """With no model in the plan, it examines the machine for gpt-oss with Eagle3."""
    model = plan.line.model if plan.line else None
    kernel = diagnose(scan.installed_libraries(), first_gpu(), plan.engine_settings if model else None)
    findings = list(check_hooks(plan.settings))
    if not model or is_gpt_oss(model):
        findings += kernel_findings(kernel, plan.settings)
    return Examination([*findings, *check_start(plan), *([] if model else [check_vocabulary(None)])], kernel)


def described(plan: Plan) -> str:
    redactor = Redactor()
    ours = {name: sorted(value) if name == "skip" else value for name, value in vars(plan.settings).items() if value}
    settings = {name: value for name, value in ours.items() if name != "dry_run"}
    parts = redactor.ours({"options": redactor.value(plan.options), "settings": settings})
    command = shlex.join(["trtllm-serve", *redactor.command(plan.arguments)])
    return f"command: {command}\n{yaml.safe_dump(parts, sort_keys=False)}"
