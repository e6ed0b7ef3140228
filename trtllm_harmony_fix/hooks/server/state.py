"""What this server process knows about itself."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ... import __version__
from ...base.catalogue import HOOKS
from ...launch.settings import Settings
from ...turn.ledger import Ledger
from ...turn.runner import Turn
from ..patcher import Installation
from .recorder import Recorder
from .workers import Workers


@dataclass
class State:
    settings: Settings = field(default_factory=Settings)
    hooks: Installation = field(default_factory=Installation)
    ledger: Ledger = field(default_factory=Ledger)
    guard: dict[str, Any] = field(default_factory=dict)
    announced: bool = False
    recorder: Recorder | None = None
    self_test: dict[str, Any] = field(default_factory=lambda: {"result": "skipped", "detail": "it has not run"})

    def __post_init__(self) -> None:
        self.workers = Workers(self.hooks)

    @property
    def cache_may_be_spoilt(self) -> bool:
        return bool(self.guard.get("speculation")) and self.workers.cache_may_be_spoilt

    def record(self, request_id: str, turn: Turn) -> None:
        self.ledger.record(request_id, turn.history)
        if self.settings.capture:
            self.recorder = self.recorder or Recorder(Path(self.settings.capture).expanduser())
            self.recorder.offer(request_id, turn)

    def hook_report(self) -> list[dict[str, Any]]:
        report = []
        for hook in HOOKS:
            if not hook.in_worker and hook.name in self.hooks.states:
                described = {key: getattr(hook, key) for key in ("name", "target", "reason", "link", "removal")}
                report.append(described | dict(zip(("state", "detail"), self.hooks.states[hook.name], strict=True)))
        return report

    def status(self) -> dict[str, Any]:
        return {
            "version": __version__,
            "hooks": self.hook_report(),
            "kernel": self.workers.kernel_status(),
            "workers": self.workers.reports,
            "silent_ranks": self.workers.silent_ranks,
            "self_test": self.self_test,
            "guard": self.guard,
            "captures": self.recorder and {"written": self.recorder.written, "lost": self.recorder.lost},
            "counters": self.ledger.snapshot(),
        }


STATE = State()
