"""Ends the server when its engine is dead, so that its supervisor restarts it, and ends its turns at SIGTERM."""

import asyncio
import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

import psutil
from starlette.types import ASGIApp

from ..harmony.faults import Fault
from ..serving.health import EngineHealth
from .workers import Workers

logger = logging.getLogger(__name__)
FINISHING_SECONDS = 20.0  # after SIGTERM. The exports kill no sooner than 30 seconds after it.
_LAST_WORDS_SECONDS = 3.0  # in which errors reach the clients, and /health says 503
_EVERY = 0.25  # seconds


class Watchdog:
    """On a thread of its own, since a dead engine can block the event loop too."""

    def __init__(
        self, health: EngineHealth, workers: Workers, is_running: Callable[[], bool] | None, stall_seconds: int
    ) -> None:
        self._health, self._workers, self._is_running, self._stall_seconds = health, workers, is_running, stall_seconds
        self._is_over = threading.Event()
        self._is_terminating = False

    async def start(self, _: ASGIApp) -> None:
        self._loop = asyncio.get_running_loop()
        threading.Thread(target=self._watch, name="harmony-watchdog", daemon=True).start()
        if threading.current_thread() is threading.main_thread() and callable(then := signal.getsignal(signal.SIGTERM)):

            def on_sigterm(number: int, frame: FrameType | None) -> None:
                self._is_terminating = True
                self._loop.call_soon_threadsafe(self._loop.call_later, FINISHING_SECONDS, self._end_turns)
                then(number, frame)  # uvicorn's, which stops listening and waits for every open reply

            signal.signal(signal.SIGTERM, on_sigterm)

    def stop(self) -> None:
        self._is_over.set()

    def _end_turns(self) -> None:
        self._health.end(Fault.SERVER_STOPPING, "Try again when it is back.")

    def _watch(self) -> None:
        if not (cause := self._await_death()):
            return
        logger.critical("The engine is dead: %s. The server exits, so that it can be restarted.", cause)
        advice = f"It is dead: {cause}. The server is exiting. Try again when it has been restarted."
        self._loop.call_soon_threadsafe(self._health.end, Fault.ENGINE_ERROR, advice)
        if not self._is_terminating:  # a signal to the whole group ends the workers first, and that is no failure
            time.sleep(_LAST_WORDS_SECONDS)
            exit_with_failure()

    def _await_death(self) -> str | None:
        """None if the server shuts down first."""
        processes = self._workers.processes_here()
        progress, since = self._progress(), time.monotonic()
        while not self._is_over.wait(_EVERY):
            engines = self._workers.engines
            if (latest := self._progress()) != progress or not self._can_be_stalled():
                progress, since = latest, time.monotonic()
            causes = [f"the loop of rank {rank} has ended" for rank, engine in engines.items() if engine["has_stopped"]]
            causes += [f"the process of rank {rank} has ended" for rank, one in processes.items() if has_ended(one)]
            if self._is_running and not self._is_running():
                causes.append("TensorRT-LLM has shut it down")
            if self._stall_seconds and time.monotonic() - since > self._stall_seconds:
                causes.append(f"it has work, and took no step in {self._stall_seconds} s (--harmony-stall-seconds)")
            if causes and not self._is_over.is_set():
                return causes[0]
        return None

    def _progress(self) -> list[int | None]:
        engines = self._workers.engines.values()
        return [self._health.steps, *(None if engine["is_blocked"] else engine["steps"] for engine in engines)]

    def _can_be_stalled(self) -> bool:
        """Only a worker's count of steps shows a long prefill, or a request on another route."""
        engines = [engine for engine in self._workers.engines.values() if engine["steps"] is not None]
        return bool(engines) and (self._health.has_work or any(engine["has_work"] for engine in engines))


def has_ended(process: psutil.Process) -> bool:
    """A zombie has too: a container may have nothing to reap it."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def exit_with_failure() -> NoReturn:
    """At once, since upstream's own shutdown waits for the engine. A worker left behind would keep the GPU's memory."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    logging.shutdown()
    os._exit(1)
