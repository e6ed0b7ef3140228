"""What the hooks inside the engine do with upstream's objects, and with objects that they do not expect."""

import asyncio
import importlib
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from trtllm_harmony_fix.hooks import patcher as patching
from trtllm_harmony_fix.trtllm import lookup


class ErrorResponse(NamedTuple):
    client_id: int
    error_msg: str
    request_id: int


@pytest.fixture
def hooked(monkeypatch):
    """Puts a hook round the functions given, by their keys in names.py, and returns an object that has them."""

    def install(name, **functions):
        holder = type("Upstream", (), functions)
        module = importlib.import_module(f"trtllm_harmony_fix.hooks.in_worker.{name.replace('-', '_')}")
        found = {"error_response": ErrorResponse, "request_error": LookupError}
        monkeypatch.setattr(patching, "locate", lambda key: None)
        monkeypatch.setattr(module, "locate", lambda key: (holder, key))
        monkeypatch.setattr(module, "find", found.get, raising=False)
        for absent in ("stores_only_computed_blocks", "rpc_submit"):
            monkeypatch.setattr(lookup.Upstream, absent, None, raising=False)
        assert install.hooks.apply(name).state == "applied"
        return holder()

    install.hooks = patching.Installation()
    return install


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("draft-budget", "schedule"),
        ("step-budget", "schedule"),
        ("finish-prefill", "try_cancel"),
        ("finish-shutdown", "fetch_requests"),
        ("request-errors", "filter_response"),
        ("postprocess-errors", "postprocess_loop"),
    ],
)
def test_a_hook_that_meets_the_unexpected_leaves_the_call_to_upstream(hooked, caplog, name, target):
    executor = hooked(name, **{target: lambda self: 7}, enqueue_request=id, max_total_draft_tokens=3)
    assert hooked.hooks.present_fit(name).state == "applied"
    assert [getattr(executor, target)() for _ in range(3)] == [7] * 3
    assert hooked.hooks.present_fit(name).state == "failed" and caplog.text.count(f"The hook {name} failed") == 1


def test_only_after_a_shutdown_is_an_empty_engine_not_idle(hooked):
    def is_idle(self, waiting_queue, total_num_active_requests):
        return not total_num_active_requests

    executor = hooked("finish-shutdown", fetch_requests=is_idle, is_shutdown=False)
    assert executor.fetch_requests([], 0)
    executor.is_shutdown = True
    assert not executor.fetch_requests([], 0) and not executor.fetch_requests([], total_num_active_requests=0)


def test_a_half_read_prompt_is_cancelled_only_at_a_shutdown(hooked):
    executor = hooked("finish-prefill", try_cancel=lambda self, request: True, is_shutdown=False)
    unread, half_read = (
        SimpleNamespace(state=SimpleNamespace(name="CONTEXT_INIT"), context_current_position=at) for at in (0, 64)
    )
    assert executor.try_cancel(unread) and not executor.try_cancel(half_read)
    executor.is_shutdown = True
    assert executor.try_cancel(half_read)


def test_a_request_gets_one_error_and_nothing_after_it(hooked):
    worker = hooked("request-errors", filter_response=lambda self, one: one, enqueue_request=lambda self: 1 / 0)
    worker._results = {1: SimpleNamespace(), 2: SimpleNamespace()}
    sent = [(1, False), (1, True), (1, True), (1, False), (2, False), (3, False)]
    responses = [SimpleNamespace(client_id=number, has_error=is_error.__bool__) for number, is_error in sent]
    assert [bool(worker.filter_response(one)) for one in responses] == [True, True, False, False, True, False]
    with pytest.raises(LookupError, match="division by zero"):
        worker.enqueue_request()


def test_a_postprocess_worker_answers_a_failure_once_and_goes_on(hooked):
    async def loop(self):
        while True:
            response = (await self._pull_pipe.get_async()).rsp
            self._records[response.client_id] = "open"
            yield [(response.client_id, 6 // response.result.number)]

    def step(client_id, number, is_final=False):
        return SimpleNamespace(client_id=client_id, result=SimpleNamespace(number=number, is_final=is_final))

    async def outputs(*batches):
        worker, pipe = hooked("postprocess-errors", postprocess_loop=loop), asyncio.Queue()
        worker._records, worker._pull_pipe = {}, SimpleNamespace(get_async=pipe.get)
        for batch in batches:
            pipe.put_nowait(batch and [SimpleNamespace(rsp=response) for response in batch])
        return [batch async for batch in worker.postprocess_loop()], list(worker._records)

    refused = ErrorResponse(3, "refused", 3)
    batches = [step(1, 1), step(2, 0), refused, step(1, 2)], [step(2, 1)], [step(2, 1, True), step(1, 3)], None
    first = [(1, 6), ErrorResponse(2, "integer division or modulo by zero", 2), refused, (1, 3)]
    assert asyncio.run(outputs(*batches)) == ([first, [(1, 2)], None], [1])
