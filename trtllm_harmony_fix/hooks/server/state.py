"""What this server process knows about itself."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from ... import __version__
from ...turn.ledger import Ledger
from ...turn.runner import Turn
from ..catalogue import HOOKS
from ..patcher import Installation
from ..settings import Settings


@dataclass
class State:
    settings: Settings = field(default_factory=Settings)
    hooks: Installation = field(default_factory=Installation)
    ledger: Ledger = field(default_factory=Ledger)
    guard: dict[str, Any] = field(default_factory=dict)
    announced: bool = False
    cache_may_be_spoilt: bool = False

    def record(self, request_id: str, turn: Turn) -> None:
        self.ledger.record(request_id, turn.history)

    def hook_report(self) -> list[dict[str, Any]]:
        report = []
        for hook in HOOKS:
            if hook.name in self.hooks.states:
                described = {key: value for key, value in dataclasses.asdict(hook).items() if key != "module"}
                report.append(described | dict(zip(("state", "detail"), self.hooks.states[hook.name], strict=True)))
        return report

    def status(self) -> dict[str, Any]:
        return {
            "version": __version__,
            "hooks": self.hook_report(),
            "guard": self.guard,
            "counters": self.ledger.snapshot(),
        }


STATE = State()
