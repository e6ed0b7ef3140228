import asyncio

import pytest

from trtllm_harmony_fix.serving import read_ahead
from trtllm_harmony_fix.serving.metrics import Metrics
from trtllm_harmony_fix.serving.read_ahead import ReadAhead

TOKENS = list(range(6000))


class World:
    """An engine that ends a slice only when it is told to."""

    def __init__(self, reuses=True):
        self.metrics, self.slices, self.reuses, self.cached = Metrics(), [], reuses, 1000
        self.reader, self.request, self.results = ReadAhead(self.metrics), self.metrics.traffic.request, asyncio.Queue()

    async def read(self, tokens):
        self.slices.append(len(tokens))
        if error := await self.results.get():
            raise error
        cached, self.cached = min(self.cached, len(tokens) - 1), max(self.cached, len(tokens))
        return cached if self.reuses else 0

    async def answer(self, tokens=TOKENS):
        async def encode():
            return tokens, 1000

        with self.request():
            self.reader.offer("", self.read, encode)
        await self.end_slices(0)

    async def end_slices(self, count, error=None):
        for _ in range(count):
            self.results.put_nowait(error)
        for _ in range(20):
            await asyncio.sleep(0)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(read_ahead, "PAUSE_SECONDS", 0)
    return lambda story: asyncio.run(story())


def test_it_reads_in_slices_and_counts_what_was_new(run):
    @run
    async def story():
        await (world := World()).answer()
        await world.end_slices(9)
        assert (world.slices, world.metrics.totals["read_ahead_tokens"]) == ([3048, 5096, 6000], 5000)
        assert len(asyncio.all_tasks()) == 1


def test_a_request_waits_for_one_slice_and_no_later_one_trusts_the_cache(run):
    @run
    async def story():
        await (world := World()).answer()
        with world.request():
            await world.end_slices(9)
            assert world.slices == [3048]
        await world.end_slices(0)
        assert world.slices == [3048, 2048, 4096, 6000]


@pytest.mark.parametrize(("owner", "slices"), [("", 1), ("key-2", 4)])
def test_the_follow_up_itself_ends_it(run, owner, slices):
    @run
    async def story():
        await (world := World()).answer()
        with world.request():
            world.reader.note_prompt(owner, [*TOKENS, 7])
        await world.end_slices(9)
        assert len(world.slices) == slices


@pytest.mark.parametrize("length", [6000, 1500])
def test_it_stops_for_good_where_nothing_is_reused(run, length):
    @run
    async def story():
        world = World(reuses=False)
        for _ in range(3):
            await world.answer(TOKENS[:length])
            await world.end_slices(9)
        assert len(world.slices) == 2 and not world.reader.is_on


def test_a_failed_slice_ends_only_its_own_prompt(run, caplog):
    @run
    async def story():
        await (world := World()).answer()
        await world.end_slices(1, RuntimeError("out of KV cache"))
        await world.answer(TOKENS[:2000])
        assert world.slices == [3048, 2000] and "out of KV cache" in caplog.text


def test_nothing_is_read_after_a_stop_or_for_a_few_tokens(run):
    @run
    async def story():
        await (world := World()).answer(TOKENS[:1050])
        await world.answer()
        world.reader.stop()
        await world.end_slices(9)
        assert world.slices == [3048] and len(asyncio.all_tasks()) == 1
