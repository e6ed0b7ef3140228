"""What the hooks of one server process share. Each gets it as an argument."""

import logging
from dataclasses import dataclass, field
from typing import Any

from ... import __version__
from ...base.catalogue import HOOKS
from ...launch.settings import Settings
from ...serving.metrics import Metrics
from ..patcher import Installation
from .workers import Workers

logger = logging.getLogger(__name__)


@dataclass
class Process:
    settings: Settings
    hooks: Installation = field(default_factory=Installation)
    metrics: Metrics = field(default_factory=Metrics)
    has_announced: bool = False

    def __post_init__(self) -> None:
        self.workers = Workers(self.hooks)

    def announce(self) -> None:
        if self.has_announced:
            return
        self.has_announced = True
        logger.info(
            "trtllm-harmony-fix %s. The guard is in place (--harmony-unfixed %s).", __version__, self.settings.unfixed
        )
        for hook in self.hook_report():
            level = logging.INFO if hook["state"] == "applied" else logging.WARNING
            logger.log(level, "Hook %s: %s (%s)", hook["name"], hook["state"], hook["detail"] or hook["target"])

    def hook_report(self) -> list[dict[str, Any]]:
        report = []
        for hook in HOOKS:
            if not hook.in_worker and hook.name in self.hooks.states:
                described = {key: getattr(hook, key) for key in ("name", "target", "reason", "link", "removal")}
                report.append(described | dict(zip(("state", "detail"), self.hooks.states[hook.name], strict=True)))
        return report
