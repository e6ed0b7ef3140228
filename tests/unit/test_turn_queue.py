import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtllm_harmony_fix.api.errors import BadRequest
from trtllm_harmony_fix.harmony.faults import Fault
from trtllm_harmony_fix.serving import asgi, reply
from trtllm_harmony_fix.serving.health import EngineHealth
from trtllm_harmony_fix.serving.metrics import Metrics
from trtllm_harmony_fix.serving.turn_queue import MAX_WAITING, TurnQueue
from trtllm_harmony_fix.serving.upstream_turns import UpstreamTurns


def order_of(places):
    """In which they are let in, if the oldest that runs always ends first."""
    order = []
    for ended in range(len(places)):
        order += [place for place in places if place.is_let_in.is_set() and place not in order]
        order[ended].leave()
    return order


def test_one_key_is_first_come_first_served():
    queue = TurnQueue(2)
    places = [queue.join("") for _ in range(9)]
    assert queue.waiting == {"": 7} and order_of(places) == places


def test_keys_take_turns_and_a_newcomer_goes_first():
    queue = TurnQueue(2)
    assert "".join(place.key for place in order_of([queue.join(key) for key in "aaaaaabbbcc"])) == "aabcabcabaa"


def test_a_wide_request_is_not_passed_for_ever():
    queue = TurnQueue(4)
    places = [*(queue.join("a") for _ in range(20)), wide := queue.join("b", 99)]
    assert order_of(places).index(wide) == 4


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 6)) | st.integers(0, 30)))
def test_no_slot_is_given_twice_or_lost(events):
    queue, places = TurnQueue(4), []
    for event in events:
        if isinstance(event, tuple):
            places.append(queue.join(*event))
        elif places:
            (left := places.pop(event % len(places))).leave()
            left.leave()
        taken = sum(place.slots for place in places if place.is_let_in.is_set())
        assert taken <= 4 and bool(taken) == bool(places)
    assert len(order_of(places)) == len(places) and not queue.waiting and queue.join("a", 4).is_let_in.is_set()


@pytest.mark.parametrize("path", [asgi.CHAT, asgi.RESPONSES, asgi.MESSAGES, "/v1/completions"])
def test_past_the_limit_only_that_key_is_told_to_retry(path):
    queue = TurnQueue(1)
    for _ in range(1 + MAX_WAITING):
        queue.refuse_if_full("a")
        queue.join("a")
    queue.refuse_if_full("b")
    with pytest.raises(BadRequest) as raised:
        queue.refuse_if_full("a")
    response = asgi.error_response(raised.value, {"path": path})
    body = json.loads(response.body)
    assert (response.status_code, response.headers["retry-after"]) == (429, "10")
    assert "x-should-retry" not in response.headers and body["error"]["type"] == "rate_limit_error"
    assert ("type" in body) == (path == asgi.MESSAGES)


class Upstream:
    """A request to upstream's route, behind a turn that holds the only slot."""

    def __init__(self, app, send=None):
        self.queue, self.sent, self.gone = TurnQueue(1), [], asyncio.Event()
        self.health, self.ahead = EngineHealth(self.queue.let_all_in), self.queue.join("other")
        scope = {"type": "http", "path": "/v1/completions", "headers": []}
        turns = UpstreamTurns(app, self.queue, self.health, Metrics())
        self.task = asyncio.ensure_future(turns.answer(b'{"stream":true}', scope, self.receive, send or self.send))

    async def receive(self):
        await self.gone.wait()
        return {"type": "http.disconnect"}

    async def send(self, message):
        self.sent.append(message.get("status") or message["body"])


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def run(story):
    asyncio.run(asyncio.wait_for(story(), 20))


def test_a_waiting_stream_of_upstreams_is_kept_alive_and_gets_a_late_error_as_an_event(monkeypatch):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.005)

    @run
    async def story():
        request = Upstream(None)
        await until(lambda: len(request.sent) > 2)
        request.health.end(Fault.SERVER_STOPPING, "Try again.")
        await request.task
        assert request.sent[:3] == [200, b"\n", b"\n"]
        assert json.loads(request.sent[-1].removeprefix(b"data: "))["error"]["code"] == "server_stopping"


def test_a_client_that_does_not_read_keeps_no_slot():
    @run
    async def story():
        request = Upstream(asgi.json_response("{}"), send=lambda message: asyncio.Event().wait())
        await until(lambda: request.queue.waiting)
        request.ahead.leave()
        await until(lambda: not request.queue.running)
        assert not request.task.done()


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_client_that_leaves_frees_its_place_although_upstream_never_answers(has_begun):
    @run
    async def story():
        request = Upstream(lambda *_: asyncio.Event().wait())
        await until(lambda: request.queue.waiting)
        if has_begun:
            request.ahead.leave()
            await asyncio.sleep(0.01)
        request.gone.set()
        await request.task
        await until(lambda: not request.queue.waiting and not request.queue.running[""])
        assert not request.sent
