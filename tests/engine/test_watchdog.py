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
from trtllm_harmony_fix.app import rank as ours
from trtllm_harmony_fix.app.workers import Workers

(workers := Workers()).give_orders(1, [])
with ours.around_setup(worker := object.__new__(GenerationExecutorWorker)):
    engine = SimpleNamespace(is_shutdown=False, can_enqueue_requests=lambda: False, shutdown=lambda: None)
    vars(worker).update(engine=engine, doing_shutdown=False, llm_args=None, _executor_config=None)
    worker._handle_background_error = lambda: None
workers.wait_for_reports()
seen = [workers.engines[0]["has_stopped"]]
worker.__exit__(ValueError, None, None)
seen.append(workers.engines[0]["has_stopped"])
del worker
print("\\n", *seen, workers.engines[0]["has_stopped"])
"""


IDLE, RUNNING = {}, {"active_requests": [1], "num_scheduled_requests": 1}
UNSCHEDULED, QUEUED = {"active_requests": [1]}, {"waiting_queue": [1]}


class OneRank:
    ended_ranks = ()

    def __init__(self, steps, states):
        self._steps, self._states = steps, itertools.cycle(states)

    @property
    def engines(self):
        state = {"iter_counter": next(self._steps), "num_scheduled_requests": 0} | next(self._states)
        return {0: worker_figures(SimpleNamespace(engine=SimpleNamespace(**state)))}


async def is_stalled(workers, patience):
    """While clients keep asking, and give up after `patience` seconds. With None, only other routes have clients."""
    dog = watchdog.Watchdog(health := EngineHealth(), workers, None, stall_seconds=0.4)
    watching = asyncio.ensure_future(asyncio.to_thread(dog._await_death))

    async def keep_asking():
        while patience:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(health.wait_for(asyncio.Event().wait()), patience)

    asking = asyncio.ensure_future(keep_asking())
    await asyncio.wait([watching], timeout=2)
    dog.stop()
    asking.cancel()
    return "took no step" in str(await watching)


@pytest.mark.parametrize(
    ("steps", "states", "patience", "is_dead"),
    [
        pytest.param(itertools.repeat(7), [RUNNING], 0.03, True, id="hung"),
        pytest.param(itertools.count(), [UNSCHEDULED], 0.03, True, id="schedules-nothing"),
        pytest.param(itertools.count(), [QUEUED], 0.03, True, id="spins-while-turns-wait"),
        pytest.param(itertools.count(), [QUEUED], None, True, id="spins-while-another-route-waits"),
        pytest.param(itertools.count(), [IDLE, IDLE, RUNNING], 9, True, id="runs-new-requests-and-answers-none"),
        pytest.param(itertools.count(), [RUNNING], 9, False, id="a-long-prefill"),
        pytest.param(itertools.count(), [RUNNING | QUEUED], 9, False, id="a-full-batch"),
        pytest.param(itertools.count(), [IDLE, RUNNING], 0.03, False, id="clients-give-up-between-reports"),
        pytest.param(itertools.repeat(7), [IDLE], None, False, id="idle"),
    ],
)
def test_only_a_step_that_runs_a_request_is_progress(monkeypatch, steps, states, patience, is_dead):
    monkeypatch.setattr(watchdog, "_EVERY", 0.05)
    monkeypatch.setattr(watchdog, "_REPORT_LAG", 0.3)
    assert asyncio.run(is_stalled(OneRank(steps, states), patience)) == is_dead


@pytest.mark.parametrize("host", [hosts.REAL])
def test_a_worker_that_has_shut_itself_down_is_reported_as_stopped(host):
    assert hosts.python(host, SHUT_DOWN).stdout.split()[-3:] == ["False", "True", "True"]
