"""Writes a capture of each damaged turn, on a thread of its own, so that no disk can slow or fail a request."""

import atexit
import json
import logging
import queue
import threading
import time
import uuid
from pathlib import Path

from ..base.files import write_atomically
from ..turn.runner import Turn
from .capture import Capture

logger = logging.getLogger(__name__)
MAX_TOTAL_BYTES = 100 << 20
MAX_WAITING_BYTES = 100 << 20
_STUCK_SECONDS = 5.0
_PATTERN = "capture-????????T??????Z-*.json"  # nothing else in the folder is ever removed


class Recorder:
    def __init__(self, folder: Path) -> None:
        self.written = self.lost = 0
        self._folder = folder
        self._waiting: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._bytes_in = self._bytes_out = 0  # only one thread writes each counter, so no lock is needed
        self._sizes: dict[Path, int] | None = None  # oldest first
        self._total = 0
        self._last_problem = ""
        self._thread = threading.Thread(target=self._write_for_ever, name="harmony-captures", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def offer(self, request_id: str, turn: Turn) -> None:
        if not turn.history.was_damaged:
            return
        note = f"Request {request_id[:100]}: {', '.join(fault.code for fault in turn.history.faults)}."
        content = json.dumps(Capture.of(turn.options, turn.history.attempts, turn.vocabulary, note).to_json()).encode()
        if self._bytes_in - self._bytes_out + len(content) > MAX_WAITING_BYTES:
            self._lose(f"{MAX_WAITING_BYTES >> 20} MiB of captures are already waiting to be written")
        else:
            self._bytes_in += len(content)
            self._waiting.put(content)

    def close(self) -> None:
        """Write all that is waiting, for as long as the disk goes on taking it."""
        self._waiting.put(None)
        before = None
        while self._thread.is_alive() and before != (before := self._bytes_out):
            self._thread.join(_STUCK_SECONDS)
        if self._thread.is_alive():
            logger.warning("The disk is stuck, so some captures were not written to %s.", self._folder)

    def _write_for_ever(self) -> None:
        for content in iter(self._waiting.get, None):
            try:
                self._write(content)
            except Exception as error:
                self._lose(getattr(error, "strerror", None) or repr(error))
            else:
                self.written, self._last_problem = self.written + 1, ""
            self._bytes_out += len(content)

    def _write(self, content: bytes) -> None:
        if len(content) > MAX_TOTAL_BYTES:
            raise ValueError("the capture is larger than the folder's limit")
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._sizes is None:
            self._sizes = {path: path.stat().st_size for path in sorted(self._folder.glob(_PATTERN))}
            self._total = sum(self._sizes.values())
        path = self._folder / f"capture-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:8]}.json"
        write_atomically(path, content)
        self._sizes[path] = len(content)
        self._total += len(content)
        while self._total > MAX_TOTAL_BYTES:
            self._total -= self._sizes.pop(oldest := next(iter(self._sizes)))
            oldest.unlink(missing_ok=True)

    def _lose(self, problem: str) -> None:
        self.lost += 1
        if problem != self._last_problem:
            self._last_problem = problem
            logger.warning(
                "A capture could not be written to %s: %s. Requests are not affected.", self._folder, problem
            )
