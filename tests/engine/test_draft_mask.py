"""The hook `per-request` on real tensors, and on TensorRT-LLM's own batch preparation and acceptance."""

import random
from types import SimpleNamespace

import pytest

from support import hosts
from support.needs import needs
from trtllm_harmony_fix.hooks.in_worker import per_request

pytestmark = needs(modules=["torch"])


def fill(mask, flags):
    import torch

    requests = [SimpleNamespace(py_request_id=row, flag=flag) for row, flag in enumerate(flags)]
    metadata = SimpleNamespace(request_ids=list(range(len(flags))), draft_tokens=torch.zeros(0, dtype=torch.int))
    mask.guarded(mask.fill, metadata, requests[::-1])


def test_a_recorded_step_follows_each_new_batch():
    """A trace, like a CUDA graph, replays tensor operations and no Python."""
    import torch

    def step(counts):
        mask.clamp(counts)
        return counts

    mask, chance = per_request.DraftMask(lambda request: request.flag), random.Random(0)
    fill(mask, [False] * 8)
    with pytest.warns(Warning):  # that len() is frozen, as a graph's batch size is
        recorded = torch.jit.trace(step, torch.full([8], 4), check_trace=False)
    for _ in range(50):
        fill(mask, flags := [chance.random() < 0.4 for _ in range(8)])
        assert recorded(torch.full([8], 4)).tolist() == [1 if flag else 4 for flag in flags]


def test_an_error_stops_the_hook_and_frees_its_rows(caplog):
    import torch

    mask = per_request.DraftMask(lambda request: 1 / request.flag)
    fill(mask, [1, 1])
    fill(mask, [1, 0])
    fill(mask, [1, 1])
    mask.clamp(counts := torch.full([2], 4))  # as a captured graph still would
    assert counts.tolist() == [4, 4] and "ZeroDivisionError" in mask.to_json()["stopped_by"]
    assert caplog.text.count("turned itself off") == 1


@hosts.NEEDS_SOURCE
@pytest.mark.slow
def test_mixed_batches_in_upstreams_own_code():
    assert hosts.python("real", "from support.real_batches import main; main()").stdout.count("checked") == 3
