"""Hook `per-request`: a request with `"speculation": false`, called draftless, accepts no drafted token.

Each step of such a request keeps only its first token, which the target model chose itself.
"""

import itertools
import logging
from collections.abc import Callable, Iterable
from typing import Any, TypedDict

from ...trtllm import draftless
from ...trtllm.lookup import locate
from ..patcher import Function, Patcher

logger = logging.getLogger(__name__)
MAX_ROWS = 1 << 16  # CUDA graphs hold the mask's address, so it can never grow


class MaskState(TypedDict):
    stopped_by: str | None
    has_filled: bool
    has_clamped: bool


class DraftMask:
    """Marks the draftless requests of a batch, with one flag on the GPU for each row."""

    def __init__(self, is_draftless: Callable[[Any], bool]) -> None:
        self.stopped_by: str | None = None
        self._is_draftless = is_draftless
        self._flags: Any = None
        self._rows: list[int] = []  # the rows whose flags are set
        self._has_clamped = False

    def to_json(self) -> MaskState:
        return {"stopped_by": self.stopped_by, "has_filled": self._flags is not None, "has_clamped": self._has_clamped}

    def fill(self, metadata: Any, requests: Iterable[Any]) -> None:
        """Flags the rows of the draftless requests. This runs before each step, outside any CUDA graph.

        The first call allocates the flags. It comes at warm-up, when this rank has chosen its GPU.
        """
        if self._flags is None:
            self._flags = metadata.draft_tokens.new_zeros(MAX_ROWS, dtype=bool)
        ids = {request.py_request_id for request in requests if self._is_draftless(request)}
        # The engine reorders `requests`. Only `request_ids` is in the order of the rows.
        self._set([row for row, request_id in enumerate(metadata.request_ids) if request_id in ids])

    def clamp(self, counts: Any) -> None:
        """Sets the count of accepted tokens to 1 in each flagged row.

        In a CUDA graph this code runs only at capture, so it must not branch on which rows are draftless now.
        """
        if self._flags is None:
            raise RuntimeError("the engine accepted tokens before it showed a batch")
        counts.masked_fill_(self._flags[: len(counts)], 1)
        self._has_clamped = True

    def guarded(self, work: Callable[..., None], *arguments: Any) -> None:
        """Calls `work`, and turns the hook off for good if it raises.

        An exception in a step would fail every request.
        """
        if self.stopped_by:
            return
        try:
            work(*arguments)
        except Exception as error:
            self.stopped_by = f"{type(error).__name__}: {error}"[:300]
            logger.exception("The hook per-request has turned itself off. Every running request may now accept drafts.")
            self._clear()

    def _clear(self) -> None:
        """Clears every flag.

        Captured CUDA graphs still read the flags, and would slow whichever requests get those rows.
        """
        try:
            self._set([])
        except Exception:
            logger.exception("The hook per-request could not clear its mask, so some requests may accept no drafts.")

    def _set(self, rows: list[int]) -> None:
        """Sets the flags of these rows, and clears the others.

        The flags are written on the device. The overlap scheduler could refill a host buffer before the device had read
        it.
        """
        if rows == self._rows:
            return
        self._rows = rows
        self._flags.zero_()
        for _, run in itertools.groupby(enumerate(rows), lambda pair: pair[1] - pair[0]):
            adjacent = [row for _, row in run]
            self._flags[adjacent[0] : adjacent[-1] + 1].fill_(True)


masks: list[DraftMask] = []  # holds this process's mask while the hook is installed


def install(patcher: Patcher) -> None:
    masks.append(mask := DraftMask(draftless.recogniser()))
    patcher.on_undo(masks.clear)

    @patcher.wrap(*locate("prepare_sampling"))
    def fill_mask(original: Function, self: Any, requests: Any, *args: Any, **kwargs: Any) -> Any:
        mask.guarded(mask.fill, self, requests)
        return original(self, requests, *args, **kwargs)

    @patcher.wrap(*locate("force_acceptance"))
    def clamp_counts(original: Function, *args: Any, **kwargs: Any) -> Any:
        counts = original(*args, **kwargs)  # upstream's final counts, which all later bookkeeping follows
        mask.guarded(mask.clamp, counts)
        return counts
