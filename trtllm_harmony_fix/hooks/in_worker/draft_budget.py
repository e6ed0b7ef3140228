"""Hook `draft-budget`: under one-model speculation, the scheduler counts the drafts of every running request.

With the overlap scheduler, a request that has just finished prefill has no draft tokens yet. So the next prompt is
given their share of the step, the step exceeds max_num_tokens, and every request fails. This hook adds placeholder
drafts, as later releases do themselves.
"""

from typing import Any

from ...trtllm.lookup import locate
from ..patcher import Function, Patcher


def install(patcher: Patcher) -> None:
    @patcher.wrap(*locate("schedule"))
    def schedule(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        patcher.guarded(_fill_drafts, self)
        return original(self, *args, **kwargs)


def _fill_drafts(executor: Any) -> None:
    if getattr(executor, "drafter", None) is None and (drafts := getattr(executor, "max_total_draft_tokens", 0)):
        for request in executor.active_requests:
            if request.state.name == "GENERATION_IN_PROGRESS" and not request.draft_tokens:
                request.draft_tokens = [0] * drafts
