"""What the steps of a start share."""

import logging
from typing import Any

from .. import __version__
from ..base.catalogue import SKIPPABLE, SWITCHES, WORKER_HOOKS
from ..hooks.patcher import Fit, Installation
from ..kernel.diagnosis import Diagnosis
from ..launch.kernel_decision import KernelAction
from ..launch.plan import Plan
from ..serving.asgi import CHAT, RESPONSES
from ..serving.metrics import Metrics
from ..trtllm.lookup import misfit
from .workers import Workers

logger = logging.getLogger(__name__)
_SKIPPED = Fit("skipped", "--harmony-skip")


class Process:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.settings = plan, plan.settings
        self.hooks, self.metrics, self.workers = Installation(), Metrics(), Workers(watch_load=plan.line is not None)
        self.diagnosis: Diagnosis | None = None  # of the kernel, for gpt-oss
        self.kernel_action = KernelAction.NONE
        self.late_misfits: dict[str, str] = {}  # switches that turned out not to fit once the server was built

    def apply(self, hook: str, *arguments: Any) -> None:
        if hook not in self.settings.skip:
            self.hooks.apply(hook, *arguments)

    def fit(self, name: str) -> Fit | None:
        """Of a hook or a switch. None for a hook that this start has no use for."""
        if name in self.settings.skip:
            return _SKIPPED
        if not (switch := next((switch for switch in SWITCHES if switch.name == name), None)):
            return self.hooks.fits.get(name)
        problem = self.late_misfits.get(name) or misfit(switch.needs)
        return Fit("unfit", problem) if problem else Fit("applied")

    def is_on(self, name: str) -> bool:
        return self.fit(name) == Fit("applied")

    @property
    def unfixed_routes(self) -> list[str]:
        """Those that upstream's own handlers would answer. It has none for Messages."""
        return [route for switch, route in (("chat", CHAT), ("responses", RESPONSES)) if not self.is_on(switch)]

    def report(self) -> list[dict[str, Any]]:
        """What the status shows as `hooks`. The workers report their own."""
        shown = ("name", "target", "reason", "link", "removal")
        return [
            {key: getattr(feature, key) for key in shown} | fit._asdict()
            for feature in SKIPPABLE
            if feature not in WORKER_HOOKS and (fit := self.fit(feature.name))
        ]

    def announce(self) -> None:
        mode = self.settings.unfixed
        logger.info("trtllm-harmony-fix %s. The guard is in place (--harmony-unfixed %s).", __version__, mode)
        for hook in self.report():
            level = logging.INFO if hook["state"] == "applied" else logging.WARNING
            logger.log(level, "Hook %s: %s (%s)", hook["name"], hook["state"], hook["detail"] or hook["target"])
