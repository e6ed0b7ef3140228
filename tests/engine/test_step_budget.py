"""No step exceeds max_num_tokens under a scheduler that expects more reuse than it gets."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support import hosts, later_scheduler
from support.later_scheduler import BLOCK
from trtllm_harmony_fix.hooks.in_worker import step_budget
from trtllm_harmony_fix.hooks.patcher import Patcher

BUDGET = 1024
READING, RUNNING, DONE = (SimpleNamespace(name=name) for name in ("CONTEXT_INIT", "GENERATION_IN_PROGRESS", "DONE"))


class Request:
    def __init__(self, number, prompt, expected, cached, steps=3):
        self.request_id, self.expected, self.cached, self.steps = number, expected, cached, steps
        self.context_remaining_length = self.context_chunk_size = prompt
        self.state, self.num_draft_tokens, self.is_first_context_chunk = READING, 3, True

    is_last_context_chunk = property(lambda self: self.context_chunk_size == self.context_remaining_length)

    def read(self):
        """A chunk keeps its size, and starts after the tokens that are really reused."""
        self.context_remaining_length -= self.cached * self.is_first_context_chunk
        computed = min(self.context_chunk_size, self.context_remaining_length)
        self.context_remaining_length -= computed
        self.is_first_context_chunk, self.state = False, READING if self.context_remaining_length else RUNNING
        return computed

    def run(self):
        self.steps -= 1
        self.state = RUNNING if self.steps else DONE
        return 1 + self.num_draft_tokens


class Batch:
    """As in those releases, the list of prompts cannot be assigned."""

    def __init__(self, prompts, running):
        self._prompts, self.generation_requests = prompts, running

    context_requests = property(lambda self: list(self._prompts))

    def reset_context_requests(self, prompts):
        self._prompts = prompts


class Executor:
    max_num_tokens = BUDGET

    def __init__(self, requests, is_chunked, window=None):
        cache = SimpleNamespace(tokens_per_block=BLOCK, max_attention_window=window)
        self.llm_args = SimpleNamespace(enable_chunked_prefill=is_chunked, kv_cache_config=cache)
        self.active_requests = requests

    def _schedule(self):
        is_chunked = self.llm_args.enable_chunked_prefill
        batch = Batch(*later_scheduler.schedule(self.active_requests, BUDGET, is_chunked, lambda one: one.expected))
        return batch, [], 0

    def step_sizes(self):
        sizes = []
        while any(request.state is not DONE for request in self.active_requests):
            batch, *_ = self._schedule()
            sizes.append(sum(map(Request.read, batch.context_requests)))
            sizes[-1] += sum(map(Request.run, batch.generation_requests))
            assert sizes[-1], "an empty step would repeat for ever"
        return sizes


@pytest.fixture
def patcher(monkeypatch):
    monkeypatch.setattr(step_budget, "locate", lambda _: (Executor, "_schedule"))
    yield (patcher := Patcher())
    patcher.undo()
    assert patcher.failure is None


def largest_step(seed, is_chunked):
    dice, requests = random.Random(seed), []
    for number in range(dice.randint(1, 6)):
        prompt = dice.choice([BUDGET, dice.randint(1, BUDGET * (5 if is_chunked else 1))])
        expected, cached = (dice.randrange(prompt) // BLOCK * BLOCK for _ in range(2))
        requests.append(Request(number, prompt, expected, cached))
    return max(Executor(requests, is_chunked).step_sizes())


@pytest.mark.parametrize("is_chunked", [True, False])
def test_every_step_fits_and_every_request_ends(patcher, is_chunked):
    assert max(largest_step(seed, is_chunked) for seed in range(300)) > BUDGET
    step_budget.install(patcher)
    assert max(largest_step(seed, is_chunked) for seed in range(300)) == BUDGET


def test_a_long_prompt_that_is_really_cached_is_still_read_in_one_step(patcher):
    step_budget.install(patcher)
    assert Executor([Request(0, 50_000, 49_920, 49_920, steps=1)], True).step_sizes() == [80, 4]


@pytest.mark.parametrize(("window", "chunk"), [(None, 896), ([128, 131072], 768)])
def test_a_shortened_chunk_has_a_size_that_upstream_would_give(patcher, window, chunk):
    step_budget.install(patcher)
    batch, *_ = Executor([Request(0, 100, 0, 0), Request(1, 5000, 4992, 0)], True, window)._schedule()
    assert [(one.request_id, one.context_chunk_size) for one in batch.context_requests] == [(1, chunk), (0, 100)]


def statuses_of_prompts_sent_together(server, lengths):
    def ask(length):
        body = {"model": "gpt-oss", "prompt": [length, *[11] * (length - 1)], "max_tokens": 8}
        return server.http.post("/v1/completions", json=body).status_code

    with ThreadPoolExecutor(len(lengths)) as pool:
        return list(pool.map(ask, lengths))


@pytest.mark.slow
@pytest.mark.parametrize("host", [hosts.REAL])
@pytest.mark.parametrize("is_chunked", [True, False])
def test_on_the_real_loop(host, is_chunked):
    yaml = f"enable_chunked_prefill: {is_chunked}\nkv_cache_config: {{enable_block_reuse: true}}\n"
    command, lengths = [sys.executable, later_scheduler.__file__], [1021, 900, 700, 5000 if is_chunked else 1024]
    with hosts.serve(host, "--max_num_tokens", str(BUDGET), command=command, yaml=yaml) as server:
        for _ in ("not cached", "cached"):
            assert statuses_of_prompts_sent_together(server, lengths) == [200] * 4
        assert hosts.status(server)["workers"][0]["hooks"]["step-budget"]["state"] == "applied"


@pytest.mark.slow
@pytest.mark.parametrize("host", [hosts.REAL])
def test_without_the_hook_that_scheduler_ends_the_real_loop(host):
    yaml = "enable_chunked_prefill: true\nkv_cache_config: {enable_block_reuse: true}\n"
    flags = ["--max_num_tokens", str(BUDGET), "--harmony-skip", "step-budget"]
    with hosts.serve(host, *flags, command=[sys.executable, later_scheduler.__file__], yaml=yaml) as server:
        assert server.chat("word " * 2000).error
        assert "should be less than or equal to max_num_tokens" in server.log()
