"""Engines that are dead in ways that the scripted one cannot be."""

import asyncio
import contextlib
import itertools
from types import SimpleNamespace

import pytest

from support import hosts
from trtllm_harmony_fix.app import watchdog
from trtllm_harmony_fix.serving.health import EngineHealth
from trtllm_harmony_fix.trtllm.facts import worker_figures

SHUT_DOWN = """
from types import SimpleNamespace
from tensorrt_llm.executor.worker import GenerationExecutorWorker
from trtllm_harmony_fix.app import worker as ours
from trtllm_harmony_fix.app.workers import Workers

(workers := Workers()).give_orders(1, [])
with ours.around_setup(worker := object.__new__(GenerationExecutorWorker)):
    engine = SimpleNamespace(is_shutdown=False, can_enqueue_requests=lambda: False, shutdown=lambda: None)
    vars(worker).update(engine=engine, doing_shutdown=False, llm_args=None, _executor_config=None)
    worker._handle_background_error = lambda: None
workers.hear()
seen = [workers.engines[0]["has_stopped"]]
worker.__exit__(ValueError, None, None)
seen.append(workers.engines[0]["has_stopped"])
del worker
print("\\n", *seen, workers.engines[0]["has_stopped"])
"""


class OneRank:
    def __init__(self, steps, scheduled):
        self._steps, self._scheduled = steps, scheduled

    @property
    def engines(self):
        engine = SimpleNamespace(iter_counter=next(self._steps), active_requests=[1])
        engine.num_scheduled_requests = self._scheduled
        return {0: worker_figures(SimpleNamespace(engine=engine))}

    def processes_here(self):
        return {}


async def cause_of_death(workers):
    """While clients keep asking, and giving up."""
    dog = watchdog.Watchdog(health := EngineHealth(), workers, None, stall_seconds=0.3)
    watching = asyncio.ensure_future(asyncio.to_thread(dog._await_death))
    for _ in range(50):
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(health.wait_for(asyncio.Event().wait()), 0.03)
    dog.stop()
    return await watching


@pytest.mark.parametrize(
    ("steps", "scheduled", "is_dead"),
    [(itertools.repeat(7), 1, True), (itertools.count(), 0, True), (itertools.count(), 1, False)],
    ids=["hung", "schedules-nothing", "busy"],
)
def test_only_a_step_that_runs_a_request_is_progress(monkeypatch, steps, scheduled, is_dead):
    monkeypatch.setattr(watchdog, "_EVERY", 0.05)
    assert ("took no step" in str(asyncio.run(cause_of_death(OneRank(steps, scheduled))))) == is_dead


@pytest.mark.parametrize("host", [hosts.REAL])
def test_a_worker_that_has_shut_itself_down_is_reported_as_stopped(host):
    assert hosts.python(host, SHUT_DOWN).stdout.split()[-3:] == ["False", "True", "True"]
