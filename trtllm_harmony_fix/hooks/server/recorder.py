"""Writes a capture of each damaged turn, on a thread of its own, so that no disk can slow or fail a request."""

import atexit
import contextlib
import json
import logging
import queue
import threading
import time
import uuid
from pathlib import Path

from ...api.capture import Capture
from ...base.atomic import write_atomically
from ...turn.runner import Turn

logger = logging.getLogger(__name__)
MAX_TOTAL_BYTES = 100 << 20
_MAX_WAITING = 64
_PATTERN = "capture-????????T??????Z-*.json"  # nothing else in the folder is ever removed


class Recorder:
    def __init__(self, folder: Path) -> None:
        self.written = self.lost = 0
        self._folder = folder
        self._waiting: queue.Queue[tuple[str, Turn] | None] = queue.Queue(_MAX_WAITING)
        self._sizes: dict[Path, int] | None = None  # oldest first
        self._last_problem = ""
        self._thread = threading.Thread(target=self._write_for_ever, name="harmony-captures", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def offer(self, request_id: str, turn: Turn) -> None:
        if turn.history.was_damaged:
            try:
                self._waiting.put_nowait((request_id, turn))
            except queue.Full:
                self._lose("the disk is not keeping up")

    def close(self) -> None:
        with contextlib.suppress(queue.Full):  # the disk is stuck, which has been logged
            self._waiting.put(None, timeout=1)
            self._thread.join(5)

    def _write_for_ever(self) -> None:
        for request_id, turn in iter(self._waiting.get, None):
            try:
                self._write(request_id, turn)
            except Exception as error:
                self._lose(getattr(error, "strerror", None) or repr(error))
            else:
                self.written, self._last_problem = self.written + 1, ""

    def _write(self, request_id: str, turn: Turn) -> None:
        note = f"Request {request_id[:100]}: {', '.join(fault.code for fault in turn.history.faults)}."
        content = json.dumps(Capture.of(turn.rules, turn.history.attempts, turn.vocabulary, note).to_json()).encode()
        if len(content) > MAX_TOTAL_BYTES:
            raise ValueError("the capture is larger than the folder's limit")
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._sizes is None:
            self._sizes = {path: path.stat().st_size for path in sorted(self._folder.glob(_PATTERN))}
        path = self._folder / f"capture-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:8]}.json"
        write_atomically(path, content)
        self._sizes[path] = len(content)
        while sum(self._sizes.values()) > MAX_TOTAL_BYTES:
            del self._sizes[oldest := next(iter(self._sizes))]
            oldest.unlink(missing_ok=True)

    def _lose(self, problem: str) -> None:
        self.lost += 1
        if problem != self._last_problem:
            self._last_problem = problem
            logger.warning(
                "A capture could not be written to %s: %s. Requests are not affected.", self._folder, problem
            )
