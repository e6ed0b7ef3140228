"""A client that sends no reasoning back runs a tool loop until the context is full."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpu_rig import model
from support.harmony import THINK, TOOLS
from support.turns import VOCABULARY
from trtllm_harmony_fix.api.chat_request import parse_chat
from trtllm_harmony_fix.harmony.history import Entry, Role
from trtllm_harmony_fix.serving.backend import PromptLimit
from trtllm_harmony_fix.serving.prompts import PromptWriter
from trtllm_harmony_fix.serving.read_ahead import shared_length
from trtllm_harmony_fix.serving.reasoning_memory import RestoredHistory
from trtllm_harmony_fix.serving.reasoning_room import calls_to_strip

WRITER = PromptWriter(VOCABULARY, None)


def request_with(**fields):
    return parse_chat({"messages": [{"role": "user", "content": "Go."}], "tools": TOOLS, **fields}, "m").request


def limit_of(context):
    return PromptLimit(context, "max_seq_len", context - 1)


def history_of(steps, reasoning, result, *, sent_by_client=()):
    entries, restored = [Entry(Role.USER, "Go.")], []
    for step in range(steps):
        restored += [] if step in sent_by_client else [[len(entries)]]
        entries += [
            Entry(Role.REASONING, f"Plan {step}:" + " so" * reasoning),
            Entry(Role.CALL, "{}", str(step), "get_weather"),
            Entry(Role.RESULT, " it" * result, str(step)),
        ]
    return RestoredHistory(entries, restored)


def loop_until_full(context, reasoning, result):
    for steps in itertools.count():
        prompt = WRITER.write(request_with(), history_of(steps, reasoning, result), limit_of(context))
        if prompt.length >= context:
            assert not prompt.history.restored
            return
        yield prompt


@pytest.mark.parametrize(
    ("context", "reasoning", "result"),
    [(32_768, 1000, 1500), (32_768, 100, 500), pytest.param(131_072, 1000, 1500, marks=pytest.mark.slow)],
)
def test_the_newest_four_stay_and_the_prompt_is_seldom_read_again(context, reasoning, result):
    prompts = list(loop_until_full(context, reasoning, result))
    for steps, prompt in enumerate(prompts):
        kept, free = len(prompt.history.restored), context - prompt.length
        assert model.decode(prompt.tokens).count(THINK) == kept
        assert kept >= min(steps, 4) or free < reasoning + 20 + max(1024, 1.5 * reasoning)
        assert not kept or free > reasoning + 100
    # The engine also has the model's own output: one plan, and a call of a few tokens.
    waits = [
        later.length - shared - (reasoning + 20) * (shared == one.length)
        for one, later in itertools.pairwise(prompts)
        for shared in [shared_length(one.tokens, later.tokens)]
    ]
    assert sum(wait > result + context // 8 for wait in waits) <= 5
    assert sum(waits) <= 3 * result * len(waits)


def test_what_is_served_is_counted_and_is_the_prompt_of_what_is_left():
    for steps in range(20):
        history = history_of(steps, 300, 200)
        served = WRITER.write(request_with(max_tokens=50), history, limit_of(4096))
        assert served.length == WRITER.count(request_with(), history, limit_of(4096)).length
        assert served.tokens == WRITER.write(request_with(), served.history, None).tokens


def test_reasoning_that_the_client_sent_never_gives_way():
    prompt = WRITER.write(request_with(), history_of(10, 500, 200, sent_by_client=(0, 8)), limit_of(5000))
    assert [step for step in range(10) if f"Plan {step}:" in model.decode(prompt.tokens)] == [0, 8, 9]


@given(st.lists(st.tuples(st.integers(7, 6000), st.integers(10, 6000)), min_size=1, max_size=30))
def test_reasoning_never_comes_back_and_never_makes_a_prompt_too_long(steps):
    sizes, lengths = [size for size, _ in steps], list(itertools.accumulate(map(sum, steps)))
    stripped = [calls_to_strip(sizes[:calls], lengths[:calls], 32_767) for calls in range(1, len(steps) + 1)]
    assert stripped == sorted(stripped)
    assert stripped[-1] == len(steps) or lengths[-1] - sum(sizes[: stripped[-1]]) < 32_767 - 1000


def test_reasoning_far_beyond_any_context_is_not_even_encoded():
    lost = [steps - len(history_of(steps, 30, 1).within(1000).restored) for steps in range(100)]
    assert lost == sorted(lost) and len(set(lost)) < 10
    assert all(9 <= steps - gone <= 21 for steps, gone in enumerate(lost) if gone)
