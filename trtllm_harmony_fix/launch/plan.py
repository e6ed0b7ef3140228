"""The plan: everything that is decided about a start. `decide` makes it, and the start only carries it out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..base.catalogue import FEATURES, Fit
from ..base.releases import Release
from ..base.speculation import Speculation
from ..kernel.edits import DEFECTIVE
from ..serving.asgi import CHAT, RESPONSES
from ..serving.facts import SamplingFacts
from .engine_settings import OptionChange
from .findings import Finding
from .kernel_decision import KernelAction, KernelDecision, finding_of, verdict_of


@dataclass(frozen=True)
class Plan:
    release: Release
    is_gpt_oss: bool
    uses_harmony: bool
    ranks: int
    speculation: Speculation | None
    sampling: SamplingFacts
    kernel: KernelDecision | None  # None for another model
    kernel_check: Mapping[str, Any] | None  # kernel-check's result, if the kernel was to be edited
    hooks: Mapping[str, Fit]  # the hooks and switches that this start has a use for
    option_changes: tuple[OptionChange, ...]
    expects_worker_reports: bool
    needs_right_kernel: bool  # every rank must report a correct kernel, or the start stops
    stops_if_damaged: bool  # the server stops if most of the self-test's replies are damaged
    per_request_obstacle: str | None  # why `"speculation": false` cannot be honoured
    findings: tuple[Finding, ...]  # what the user is told about the plan; an error stops the start

    @property
    def edits_kernel(self) -> bool:
        return self.kernel is not None and self.kernel.action is KernelAction.REPAIR

    def is_on(self, name: str) -> bool:
        return is_on(self.hooks, name)

    def hooks_to_apply(self, kind: str) -> list[str]:
        return [name for name in self.hooks if self.is_on(name) and FEATURES[name].kind == kind]

    def to_json(self) -> dict[str, Any]:
        return {
            "release": self.release.version,
            "gpt_oss": self.is_gpt_oss,
            "ranks": self.ranks,
            "speculation": self.speculation and vars(self.speculation),
            "sampling": sorted(self.sampling.applied),
            "kernel": self.kernel.to_json() if self.kernel else {"action": KernelAction.NONE.value},
            "hooks": {name: {"kind": FEATURES[name].kind, **fit._asdict()} for name, fit in self.hooks.items()},
            "option_changes": [change._asdict() for change in self.option_changes],
        }

    def kernel_status(self) -> dict[str, Any]:
        """The kernel's part of the status page. It describes the kernel after the plan has been carried out."""
        status: dict[str, Any] = self.to_json()["kernel"]
        if check := self.kernel_check:
            status["check"] = check
        if check and self.kernel and self.edits_kernel:
            status |= {name: "edited" for name, state in self.kernel.diagnosis.defects.items() if state == DEFECTIVE}
            is_verified = bool(verdict_of(check))
            status |= {"verified_on_gpu": is_verified, "warning": None if is_verified else finding_of(check).message}
        return status


def is_on(hooks: Mapping[str, Fit], name: str) -> bool:
    return hooks.get(name) == Fit("applied")


def unfixed_routes(hooks: Mapping[str, Fit]) -> list[str]:
    """The routes that upstream's own handlers would answer in place of ours. Upstream has no handler for Messages."""
    return [route for switch, route in (("chat", CHAT), ("responses", RESPONSES)) if not is_on(hooks, switch)]
