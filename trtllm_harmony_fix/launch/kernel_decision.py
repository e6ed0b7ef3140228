"""What to do about the kernel, for gpt-oss with speculation on."""

import enum
from typing import NamedTuple

from ..kernel.diagnosis import Diagnosis
from ..kernel.edits import DEFECTIVE, EVIDENCE, load_edits
from .settings import Settings

_KERNEL = "The attention kernel that checks drafted tokens"
_SAFE_WAY = "--harmony-engine no-speculation avoids that kernel."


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
        return KernelDecision(
            KernelAction.NONE, f"{_KERNEL} needs no repair: this release has neither known defect.", False
        )
    if not diagnosis.is_defective:
        return KernelDecision(KernelAction.NONE, _not_judged(diagnosis))
    effects = " and ".join(edit.effect for edit in load_edits() if diagnosis.defects.get(edit.name) == DEFECTIVE)
    defective = f"{_KERNEL} can pick wrong ones in this release: it {effects}."
    if settings.engine == "stock" or "kernel-repair" in settings.skip:
        return KernelDecision(KernelAction.NONE, f"{defective} It is left as it is, as asked.")
    if not diagnosis.obstacle:
        return KernelDecision(KernelAction.REPAIR, f"{defective} It will be repaired in memory. {EVIDENCE}", False)
    cannot = f"{defective} It cannot be repaired: {diagnosis.obstacle}."
    if diagnosis.in_use:
        return KernelDecision(
            KernelAction.NO_SPECULATION, f"{cannot} Starting without speculation, which avoids that kernel."
        )
    return KernelDecision(KernelAction.NONE, f"{cannot} It may not be in use ({diagnosis.in_use_reason}). {_SAFE_WAY}")


def _not_judged(diagnosis: Diagnosis) -> str:
    if diagnosis.libraries:
        why, way_to_know = "its source is not one that we know", " trtllm-harmony kernel-check tests it."
    else:
        why, way_to_know = "no library of TensorRT-LLM with its source was found", ""
    risk = "Before 1.3.0rc21 it can pick wrong ones."
    return f"{_KERNEL} could not be judged, and is left as it is: {why}. {risk}{way_to_know} {_SAFE_WAY}"
