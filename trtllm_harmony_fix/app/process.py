"""What the steps of a start share, and the hooks through which TensorRT-LLM calls them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ..base.catalogue import FEATURES, Conditions, Fit, fits_of
from ..hooks.in_server.front_ends import has_front_ends
from ..hooks.patcher import Installation
from ..launch.download import fetch_config
from ..launch.invocation import Invocation
from ..launch.plan import Plan
from ..serving.metrics import Metrics
from ..trtllm.lookup import Upstream, incompatibility
from . import rank
from .workers import Workers


class CannotProtect(RuntimeError):
    pass


class Process:
    def __init__(self, invocation: Invocation) -> None:
        self.invocation, self.settings = invocation, invocation.settings
        self.hooks, self.metrics = Installation(), Metrics()
        self.workers = Workers(watch_load=invocation.line is not None)
        self.early_conditions = Conditions()
        self.plan: Plan | None = None  # the plan of the LLM that was built last

    def patch(
        self,
        around_loading: Callable[[dict[str, Any]], AbstractContextManager[None]],
        once_built: Callable[[Upstream], None],
        on_refused_options: Callable[[Exception], None],
    ) -> None:
        """Applies the hooks that must be in place before there is a plan."""
        if (guard := self.hooks.apply("server", once_built)).state == "unfit":
            raise CannotProtect(
                f"Not even the guard fits this TensorRT-LLM: {guard.detail}. Tool calls could be lost in silence, so "
                "this will not start. Use a newer trtllm-harmony-fix, or stock trtllm-serve with no speculation."
            )
        has_command = self.invocation.line is not None
        self.early_conditions = Conditions(
            has_command, has_command and has_front_ends(), self.invocation.names_a_download
        )
        arguments: dict[str, list[Any]] = {
            "llm": [around_loading],
            "option-errors": [on_refused_options],
            "stream-adapter": [self.metrics],
            "output-adapter": [self.metrics],
            "worker-entry": [rank.current_orders],
            "worker-setup": [rank.around_setup],
        }
        for name, fit in fits_of(self.early_conditions, self.settings.skip, {}).items():
            if FEATURES[name].is_early and fit.state == "applied":
                self.hooks.apply(name, *arguments.get(name, ()))
        if self.invocation.model:  # the hook front-ends reads its config before there is a plan
            fetch_config(self.invocation.model, self.invocation.revision)

    def early_fits(self) -> dict[str, Fit]:
        """The state of each switch, and of each hook that `patch` applies."""
        problems = {
            name: incompatibility(feature.needs) for name, feature in FEATURES.items() if feature.kind == "switch"
        }
        incompatibilities = {
            name: problem for name, problem in problems.items() if problem
        } | self.hooks.incompatibilities
        return fits_of(self.early_conditions, self.settings.skip, incompatibilities)
