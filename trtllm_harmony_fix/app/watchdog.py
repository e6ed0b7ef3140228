"""Ends the server when its engine is dead, so that its supervisor restarts it.

It also puts a deadline on a shutdown.
"""

import asyncio
import functools
import logging
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from starlette.types import ASGIApp

from ..harmony.faults import Fault
from ..serving.health import EngineHealth
from ..trtllm.facts import EngineFigures
from .exits import exit_now
from .workers import Workers

logger = logging.getLogger(__name__)
FINISHING_SECONDS = 20.0  # for open turns, after SIGTERM or Ctrl-C
CLOSING_SECONDS = 10.0  # after FINISHING_SECONDS, for other connections and for upstream's shutdown
_EXIT_DELAY_SECONDS = 3.0  # time for errors to reach the clients, while /health says 503
_REPORT_LAG = 2.0  # seconds, by which a worker's report has surely seen a new request
_EVERY = 0.25  # seconds


class Watchdog:
    """Watches the engine and the shutdown from threads of its own, since a dead engine can block the event loop too."""

    def __init__(
        self, health: EngineHealth, workers: Workers, is_running: Callable[[], bool] | None, stall_seconds: int
    ) -> None:
        self._health, self._workers, self._is_running, self._stall_seconds = health, workers, is_running, stall_seconds
        self._is_over = threading.Event()
        self._deadline: threading.Timer | None = None

    async def start(self, _: ASGIApp) -> None:
        self._loop = asyncio.get_running_loop()
        threading.Thread(target=self._watch, name="harmony-watchdog", daemon=True).start()
        for number in (signal.SIGTERM, signal.SIGINT):
            if threading.current_thread() is threading.main_thread() and callable(then := signal.getsignal(number)):
                signal.signal(number, functools.partial(self._on_signal, then))

    def stop(self) -> None:
        """Stops watching, so that upstream's orderly shutdown of its engine is not taken for a death."""
        self._is_over.set()

    def cancel_deadline(self) -> None:
        """Cancels the forced exit once upstream has shut down, since a program that built the server may go on."""
        if self._deadline:
            self._deadline.cancel()

    def _on_signal(self, then: Callable[..., Any], number: int, frame: FrameType | None) -> None:
        if not self._deadline:
            self._deadline = threading.Timer(FINISHING_SECONDS + CLOSING_SECONDS, self._cut_short, [number])
            self._deadline.daemon = True
            self._deadline.start()
            self._loop.call_soon_threadsafe(self._loop.call_later, FINISHING_SECONDS, self._end_turns)
        elif number == signal.SIGINT:  # on a second Ctrl-C, uvicorn would exit and leave the workers running
            self._cut_short(number)
        then(number, frame)  # uvicorn's handler, which stops listening and waits for every open reply

    def _end_turns(self) -> None:
        self._health.end(Fault.SERVER_STOPPING, "Try again when it is back.")

    def _cut_short(self, signal_number: int) -> None:
        logger.warning("The server exits without waiting any longer for open connections or for the engine.")
        exit_now(128 + signal_number, self._workers.process_tree)

    def _watch(self) -> None:
        if not (cause := self._await_death()):
            return
        logger.critical("The engine is dead: %s. The server exits, so that it can be restarted.", cause)
        advice = f"It is dead: {cause}. The server is exiting. Try again when it has been restarted."
        self._loop.call_soon_threadsafe(self._health.end, Fault.ENGINE_ERROR, advice)
        if not self._deadline:  # a signal to the whole group ends the workers first, and that is no failure
            time.sleep(_EXIT_DELAY_SECONDS)
            exit_now(1, self._workers.process_tree)

    def _await_death(self) -> str | None:
        """Waits until the engine is dead, and returns the cause. None if the server shuts down first."""
        clock = _StallClock(self._health)
        while not self._is_over.wait(_EVERY):
            engines = self._workers.engines
            causes = [f"the loop of rank {rank} has ended" for rank, engine in engines.items() if engine["has_stopped"]]
            causes += [f"the process of rank {rank} has ended" for rank in self._workers.ended_ranks]
            if self._is_running and not self._is_running():
                causes.append("TensorRT-LLM has shut it down")
            if self._stall_seconds and clock.read(engines) > self._stall_seconds:
                causes.append(f"it has work, and took no step in {self._stall_seconds} s (--harmony-stall-seconds)")
            if causes and not self._is_over.is_set():
                return causes[0]
        return None


class _StallClock:
    """Measures how long the engine has been stalled.

    It reads the workers' step counts, because a long prefill or a request on another route is progress that gives our
    turns no output.
    """

    def __init__(self, health: EngineHealth) -> None:
        self._health, self._outputs, self._read_at = health, health.steps, time.monotonic()
        self._steps: dict[int, int | None] = {}
        self._without_a_step = 0.0
        # Time in which a turn waited while the engine had no work. Only an output resets it, because new requests make
        # steps even when no output gets back.
        self._idle_while_awaited = 0.0

    def read(self, engines: dict[int, EngineFigures]) -> float:
        health, now = self._health, time.monotonic()
        elapsed, self._read_at = now - self._read_at, now
        counting = {rank: engine for rank, engine in engines.items() if engine["steps"] is not None}
        steps = self._steps | {rank: engine["steps"] for rank, engine in counting.items() if not engine["is_blocked"]}
        has_work = any(engine["has_work"] for engine in counting.values())
        if not counting or health.steps != self._outputs:
            self._without_a_step = self._idle_while_awaited = 0.0
        else:
            is_stuck = steps == self._steps and (has_work or health.has_work)
            self._without_a_step = self._without_a_step + elapsed if is_stuck else 0.0
            if not has_work and health.longest_wait > _REPORT_LAG:
                self._idle_while_awaited += elapsed
        self._outputs, self._steps = health.steps, steps
        return max(self._without_a_step, self._idle_while_awaited)
