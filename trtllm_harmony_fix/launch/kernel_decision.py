"""What to do about the kernel, for gpt-oss with speculation on."""

import enum
from typing import NamedTuple

from ..kernel.diagnosis import FIRST_FIXED_RELEASE, Diagnosis
from ..kernel.edits import DEFECTIVE, EVIDENCE, load_edits
from .settings import Settings

_KERNEL = "The attention kernel that checks drafted tokens"
_WITHOUT = "Starting without speculation, which avoids that kernel. --harmony-engine stock speculates all the same."


class KernelAction(str, enum.Enum):
    NONE = "none"
    REPAIR = "repair"
    NO_SPECULATION = "no-speculation"


class KernelDecision(NamedTuple):
    action: KernelAction
    reason: str
    is_warning: bool = True


def decide(diagnosis: Diagnosis, settings: Settings) -> KernelDecision:
    if settings.engine == "no-speculation":
        return KernelDecision(
            KernelAction.NO_SPECULATION, "Starting without speculation, as --harmony-engine asks.", False
        )
    if diagnosis.in_use is False:
        return KernelDecision(KernelAction.NONE, f"{_KERNEL} is not in use: {diagnosis.in_use_reason}.", False)
    if diagnosis.is_harmless:
        why = (
            f"it was mended in {FIRST_FIXED_RELEASE}"
            if diagnosis.is_unknown
            else "this release has neither known defect"
        )
        return KernelDecision(KernelAction.NONE, f"{_KERNEL} needs no repair: {why}.", False)
    problem = _defects(diagnosis) if diagnosis.is_defective else _not_judged(diagnosis)
    if settings.engine == "stock":
        return KernelDecision(KernelAction.NONE, f"{problem} It is left as it is, as asked.")
    if diagnosis.is_defective:
        obstacle = "--harmony-skip turns kernel-repair off" if "kernel-repair" in settings.skip else diagnosis.obstacle
        if not obstacle:
            return KernelDecision(KernelAction.REPAIR, f"{problem} It will be repaired in memory. {EVIDENCE}", False)
        problem += f" It cannot be repaired: {obstacle}."
    return KernelDecision(KernelAction.NO_SPECULATION, f"{problem} {_WITHOUT}")


def _defects(diagnosis: Diagnosis) -> str:
    effects = " and ".join(edit.effect for edit in load_edits() if diagnosis.defects.get(edit.name) == DEFECTIVE)
    return f"{_KERNEL} can pick wrong ones in this release: it {effects}."


def _not_judged(diagnosis: Diagnosis) -> str:
    why = "its source is not one that we know" if diagnosis.libraries else "no library with its source could be read"
    return f"{_KERNEL} could not be judged: {why}. Before {FIRST_FIXED_RELEASE} it can pick wrong ones."
