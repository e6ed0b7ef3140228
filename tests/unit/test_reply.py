"""Keep-alives, and that nothing outlives a request however it ends."""

import asyncio
import gc
import json
import weakref

import pytest

from cpu_rig import model
from support.harmony import NAMELESS_CALL, SOUND_CALL, TOOLS
from support.turns import CHECKER, VOCABULARY, options_of
from trtllm_harmony_fix.api.chat_reply import ChatStyle, ChatWriter
from trtllm_harmony_fix.serving import asgi, reply
from trtllm_harmony_fix.turn.engine import Refusal, Step
from trtllm_harmony_fix.turn.runner import Turn

PLAIN = ChatStyle("m")


class GatedEngine:
    """Silent, as in a long prefill, until its gate opens."""

    can_resubmit = speculates = False

    def __init__(self, output):
        self.output, self.gate, self.running = output, asyncio.Event(), False

    def submit(self, submission):
        self.running = True
        return self

    async def __aiter__(self):
        await self.gate.wait()
        yield Step(model.encode(self.output), "stop")

    def abort(self):
        self.running = False


class RunningUsage:
    prompt_tokens = cached_tokens = 0

    def __init__(self, turns):
        self.turns = turns

    @property
    def completion_tokens(self):
        return sum(turn.tokens for turn in self.turns)

    def timings(self, completion_tokens):
        return {}


async def exchange(engines, stream, on_frame=lambda count: None, leaves=None, style=PLAIN):
    fields, frames, outcomes = {"model": "m", "tools": TOOLS, "stream": stream}, [], []
    turns = [Turn(engine, VOCABULARY, options_of(fields), CHECKER) for engine in engines]

    async def receive():
        await (leaves or asyncio.Event()).wait()
        return {"type": "http.disconnect"}

    async def send(message):
        if body := message.get("body", b"").decode():
            frames.extend(body.removesuffix("\n\n").split("\n\n"))
        on_frame(len(frames))

    writer = ChatWriter(style, RunningUsage(turns))
    answer = reply.Reply(turns, writer, lambda _, turn: outcomes.append(turn.history.outcome), lambda: asyncio.sleep(0))
    await asgi.while_connected(answer({"type": "http", "path": asgi.CHAT}, receive, send), receive)
    for _ in range(10):
        await asyncio.sleep(0)
    assert asyncio.all_tasks() == {asyncio.current_task()} and not any(engine.running for engine in engines)
    return frames, outcomes, weakref.ref(turns[0])


def test_silence_is_filled_with_empty_lines(monkeypatch):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.01)
    engine = GatedEngine(SOUND_CALL)
    frames, _, _ = asyncio.run(exchange([engine], True, lambda count: count >= 4 and engine.gate.set()))
    deltas = [json.loads(frame[6:])["choices"][0]["delta"] for frame in frames[:-1] if frame]
    assert frames[:4] == [""] * 4 and deltas[0] == {"role": "assistant"} and "tool_calls" in deltas[-2]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("output", "leaves", "expected"),
    [(SOUND_CALL, False, "clean"), (NAMELESS_CALL, False, "unrecoverable"), (SOUND_CALL, True, "disconnected")],
)
def test_nothing_outlives_a_request(stream, output, leaves, expected):
    engine, gone = GatedEngine(output), asyncio.Event()
    (gone if leaves else engine.gate).set()
    _, outcomes, turn = asyncio.run(exchange([engine], stream, leaves=gone))
    gc.collect()
    assert outcomes == [expected] and turn() is None


@pytest.mark.parametrize("stream", [False, True])
def test_one_failed_choice_fails_the_reply_and_stops_the_others(stream):
    failing, waiting = GatedEngine(NAMELESS_CALL), GatedEngine(SOUND_CALL)
    failing.gate.set()
    frames, outcomes, _ = asyncio.run(exchange([failing, waiting], stream))
    assert outcomes == ["unrecoverable", "cancelled"]
    assert "missing_recipient" in frames[-2 if stream else -1] and not any("tool_calls" in frame for frame in frames)


def test_choices_begin_in_order_whichever_the_engine_serves_first():
    late, early = GatedEngine(SOUND_CALL), GatedEngine(SOUND_CALL)
    early.gate.set()
    frames, _, _ = asyncio.run(exchange([late, early], True, on_frame=lambda count: count and late.gate.set()))
    assert [json.loads(frame[6:])["choices"][0]["index"] for frame in frames[:3]] == [0, 1, 1]


def test_running_usage_counts_a_choice_that_has_not_begun():
    engines = [GatedEngine(SOUND_CALL), GatedEngine(SOUND_CALL)]
    for engine in engines:
        engine.gate.set()
    frames, outcomes, _ = asyncio.run(exchange(engines, True, style=ChatStyle("m", has_running_usage=True)))
    counts = [json.loads(frame[6:])["usage"]["completion_tokens"] for frame in frames[:-1]]
    length = len(model.encode(SOUND_CALL))
    assert outcomes == ["clean", "clean"] and (counts[0], counts[-1]) == (length, 2 * length)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("error", "said"), [(RuntimeError("down"), "engine_error"), (Refusal("too odd"), "too odd")])
def test_a_turn_whose_first_submit_fails_is_counted(stream, error, said):
    class FailingEngine(GatedEngine):
        def submit(self, submission):
            raise error

    frames, outcomes, _ = asyncio.run(exchange([FailingEngine(""), GatedEngine(SOUND_CALL)], stream))
    assert outcomes == ["unrecoverable"] and said in frames[-1]


def test_keep_alives_do_not_pile_up_for_a_client_that_does_not_read(monkeypatch):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.001)
    engine, sent = GatedEngine(SOUND_CALL), []

    async def send(message):
        await engine.gate.wait()
        sent.append(message)

    async def read_late():
        turns = [Turn(engine, VOCABULARY, options_of({"model": "m", "tools": TOOLS, "stream": True}), CHECKER)]
        answer = reply.Reply(turns, ChatWriter(PLAIN, RunningUsage(turns)), lambda *_: None, lambda: asyncio.sleep(0))
        asyncio.get_running_loop().call_later(0.2, engine.gate.set)
        await answer({"type": "http", "path": asgi.CHAT}, None, send)

    asyncio.run(read_late())
    assert len(sent) < 12 and any(b"tool_calls" in message.get("body", b"") for message in sent)
