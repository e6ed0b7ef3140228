"""Decides what to do about gpt-oss's attention kernel: leave it, repair it, or turn speculation off."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from ..base.releases import Change
from ..kernel.diagnosis import Diagnosis
from ..kernel.edits import DEFECTIVE, load_edits
from .findings import Finding
from .settings import Settings

_KERNEL = "The attention kernel that checks drafted tokens"
_WITHOUT = "Starting without speculation, which avoids that kernel. --harmony-engine stock speculates all the same."


class KernelAction(str, enum.Enum):
    NONE = "none"
    REPAIR = "repair"
    NO_SPECULATION = "no-speculation"


@dataclasses.dataclass(frozen=True)
class KernelDecision:
    diagnosis: Diagnosis
    action: KernelAction
    reason: str
    is_warning: bool = False

    @property
    def is_right(self) -> bool:
        """Whether the kernel will do no harm once the action has been taken."""
        return self.action is KernelAction.REPAIR or self.diagnosis.is_harmless

    @property
    def finding(self) -> Finding:
        if self.diagnosis.is_defective:
            advice = f"TensorRT-LLM {Change.FIXED_KERNEL.since} and later do not have that defect."
        elif self.diagnosis.is_unknown:
            advice = "Check that this is NVIDIA's container."
        else:
            advice = "1.3.0rc29 and later also mend rarer ones, which are not looked for here."
        if self.is_warning or self.action is KernelAction.REPAIR:
            return Finding("kernel", "warning", self.reason, advice)
        return Finding("kernel", "ok", self.reason, advice if self.diagnosis.in_use is not False else "")

    def to_json(self) -> dict[str, Any]:
        return {"action": self.action.value, "reason": self.reason, **self.diagnosis.to_json()}


def decide_kernel(diagnosis: Diagnosis, settings: Settings, obstacle: str | None = None) -> KernelDecision:
    """Chooses the action. `obstacle` is any reason why a repair is impossible, beyond those in the diagnosis."""
    if settings.engine == "no-speculation":
        return without_speculation(diagnosis, "Starting without speculation, as --harmony-engine asks.", False)
    if diagnosis.in_use is False:
        return KernelDecision(diagnosis, KernelAction.NONE, f"{_KERNEL} is not in use: {diagnosis.in_use_reason}.")
    if diagnosis.is_harmless:
        mended = f"it was mended in {Change.FIXED_KERNEL.since}"
        why = mended if diagnosis.is_unknown else "this release has neither known defect"
        return KernelDecision(diagnosis, KernelAction.NONE, f"{_KERNEL} needs no repair: {why}.")
    problem = _defects(diagnosis) if diagnosis.is_defective else _not_judged(diagnosis)
    if settings.engine == "stock":
        return KernelDecision(diagnosis, KernelAction.NONE, f"{problem} It is left as it is, as asked.", True)
    if diagnosis.is_defective:
        diagnosis = dataclasses.replace(diagnosis, obstacle=diagnosis.obstacle or obstacle)
        if not diagnosis.obstacle:
            return KernelDecision(diagnosis, KernelAction.REPAIR, f"{problem} It will be repaired in memory.")
        problem += f" It cannot be repaired: {diagnosis.obstacle}."
    return without_speculation(diagnosis, f"{problem} {_WITHOUT}", True)


def without_speculation(diagnosis: Diagnosis, reason: str, is_warning: bool) -> KernelDecision:
    unused = dataclasses.replace(diagnosis, in_use=False, in_use_reason="speculation was turned off")
    return KernelDecision(unused, KernelAction.NO_SPECULATION, reason, is_warning)


def verdict_of(check: Mapping[str, Any]) -> bool | None:
    """Whether the edited kernel is right, according to a result of kernel-check. None if the check was inconclusive."""
    return check["edited"]["agrees"] if check["checked"] and check["controls_agree"] else None


def finding_of(check: Mapping[str, Any]) -> Finding:
    if (verdict := verdict_of(check)) is not None:
        message = f"On {check['device']} the edited kernel is {'right' if verdict else 'wrong'}."
        return Finding("kernel-check", "ok" if verdict else "warning", message)
    why = check.get("reason") or "even the cases that neither defect touches came out wrong"
    advice = "It is right on a CPU, so it is made all the same. --harmony-engine no-speculation turns it off."
    return Finding("kernel-check", "warning", f"The kernel's edit could not be checked on this GPU: {why}.", advice)


def _defects(diagnosis: Diagnosis) -> str:
    effects = " and ".join(edit.effect for edit in load_edits() if diagnosis.defects.get(edit.name) == DEFECTIVE)
    return f"{_KERNEL} can pick wrong ones in this release: it {effects}."


def _not_judged(diagnosis: Diagnosis) -> str:
    why = "its source is not one that we know" if diagnosis.libraries else "no library with its source could be read"
    return f"{_KERNEL} could not be judged: {why}. Before {Change.FIXED_KERNEL.since} it can pick wrong ones."
