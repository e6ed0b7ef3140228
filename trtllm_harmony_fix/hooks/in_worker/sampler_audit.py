"""Hook `sampler-audit`: checks that each step appends the tokens that it accepted. It only reads."""

import collections
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from ...trtllm.lookup import find
from ..patcher import Function, Patcher

logger = logging.getLogger(__name__)
_MISMATCHES_LOGGED = 100


class _Before(NamedTuple):
    request: Any
    slot: int | None  # None if the request must get no token: it had finished, or is in mid-prefill
    length: int
    is_prefill: bool


class Audit:
    def __init__(self) -> None:
        self.stopped_by: str | None = None
        self.mismatches = 0
        self.steps_by_length: collections.Counter[int] = collections.Counter()

    def to_json(self) -> dict[str, Any]:
        lengths = dict(self.steps_by_length)
        steps, tokens = sum(lengths.values()), sum(length * count for length, count in lengths.items())
        return {
            "stopped_by": self.stopped_by,
            "mismatches": self.mismatches,
            "steps": steps,
            "accepted_tokens": tokens,
            "accepted_tokens_per_step": round(tokens / steps, 3) if steps else None,
            "steps_by_accepted_tokens": {str(length): lengths[length] for length in sorted(lengths)},
        }

    def guarded(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `work`, and turns the audit off for good if it raises.

        An exception in `update_requests` would fail every active request.
        """
        if self.stopped_by:
            return None
        try:
            return work(*arguments)
        except Exception as error:
            self.stopped_by = f"{type(error).__name__}: {error}"[:300]
            logger.exception(
                "The sampler audit has turned itself off after an internal error. Serving is not affected."
            )
            return None

    def before(self, state: Any) -> list[_Before]:
        if (requests := getattr(state, "requests", None)) is not None:
            batch = [(request, not request.py_decoding_iter) for request in requests]
        else:
            scheduled = state.scheduled_requests
            batch = [(request, True) for request in scheduled.context_requests]
            batch += [(request, False) for request in scheduled.generation_requests]
        noted = []
        for request, is_prefill in batch:
            if not getattr(request, "is_dummy", False):
                waits = _is_complete(request) or (is_prefill and request.context_remaining_length != 0)
                noted.append(
                    _Before(request, None if waits else request.py_seq_slot, request.get_num_tokens(0), is_prefill)
                )
        return noted

    def after(self, state: Any, noted: list[_Before]) -> None:
        # These are host tensors, and the sampler has already waited for their copy.
        slots = [before.slot for before in noted if before.slot is not None]
        counts = state.host.new_tokens_lens[slots].tolist()
        rows = zip(state.host.new_tokens[:, slots, 0].T.tolist(), counts, strict=True)
        for request, slot, length, is_prefill in noted:
            tokens, count = ([], 0) if slot is None else next(rows)
            accepted, appended = tokens[:count], _tokens_from(request, length)
            if count and not is_prefill:
                self.steps_by_length[count] += 1
            stopped_early = bool(appended) and _is_complete(request) and appended == accepted[: len(appended)]
            if (appended != accepted and not stopped_early) or request.py_end_id in appended[:-1]:
                self._report_mismatch(request, len(accepted), len(appended))

    def _report_mismatch(self, request: Any, accepted: int, appended: int) -> None:
        self.mismatches += 1
        if self.mismatches <= _MISMATCHES_LOGGED or not self.mismatches % _MISMATCHES_LOGGED:
            message = "sampler_mismatch: engine request %s was not given its accepted tokens (%d accepted, %d appended)"
            logger.warning(message, request.py_request_id, accepted, appended)


AUDIT = Audit()


def install(patcher: Patcher) -> None:
    @patcher.wrap(find("sampler_class"), "update_requests")
    def update_requests(original: Function, self: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
        noted = AUDIT.guarded(AUDIT.before, state)
        result = original(self, state, *args, **kwargs)
        if noted:
            AUDIT.guarded(AUDIT.after, state, noted)
        return result


def _is_complete(request: Any) -> bool:
    return bool(request.state.name == "GENERATION_COMPLETE")


def _tokens_from(request: Any, start: int) -> list[int]:
    if hasattr(request, "get_token"):  # get_tokens copies the whole context
        return [request.get_token(0, position) for position in range(start, request.get_num_tokens(0))]
    return list(request.get_tokens(0)[start:])
