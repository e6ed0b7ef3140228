"""What to do about the kernel, for gpt-oss with speculation on."""

import enum
from typing import NamedTuple

from ..kernel.diagnosis import Diagnosis
from .settings import Settings


class Action(str, enum.Enum):
    NONE = "none"
    REPAIR = "repair"
    NO_SPECULATION = "no-speculation"


class Decision(NamedTuple):
    action: Action
    reason: str
    is_warning: bool = True


def decide(diagnosis: Diagnosis, settings: Settings) -> Decision:
    states = ", ".join(f"{name} {state}" for name, state in diagnosis.defects.items())
    found = f"The XQA kernel ({states})"
    if settings.engine == "no-speculation":
        return Decision(Action.NO_SPECULATION, "Starting without speculation, as --harmony-engine asks.", False)
    if diagnosis.in_use is False:
        return Decision(Action.NONE, f"{found} is not in use: {diagnosis.in_use_reason}.", False)
    if diagnosis.is_harmless:
        return Decision(
            Action.NONE, f"{found} needs no repair: this release has no use for the hook kernel-repair.", False
        )
    safe_way = "--harmony-engine no-speculation is known to work."
    if not diagnosis.is_defective:
        return Decision(
            Action.NONE, f"{found} could not be judged, and is left as it is. If it is defective, {safe_way}"
        )
    if settings.engine == "stock" or "kernel-repair" in settings.skip:
        return Decision(Action.NONE, f"{found} is left as it is, as asked. It can pick wrong tokens.")
    if not diagnosis.obstacle:
        return Decision(Action.REPAIR, f"{found} will be edited in memory. That has not been verified on a GPU.", False)
    cannot = f"{found} cannot be repaired: {diagnosis.obstacle}."
    if diagnosis.in_use:
        return Decision(Action.NO_SPECULATION, f"{cannot} Starting without speculation, which is known to work.")
    return Decision(Action.NONE, f"{cannot} It may not be in use ({diagnosis.in_use_reason}). {safe_way}")
