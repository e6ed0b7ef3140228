"""The two faults of chunked prefill, on TensorRT-LLM's own scheduler and executor, and when their hooks are applied."""

import json

import pytest

from support import hosts

WITH_AND_WITHOUT = """
import importlib, json
from support.real_scheduler import read_when_cancelled, tokens_in_a_step
from trtllm_harmony_fix.hooks.patcher import Installation

def measured(*names):
    hooks = Installation()
    assert all(hooks.apply(name).state == "applied" for name in names)
    steps = [tokens_in_a_step(running, drafts) for running in range(33) for drafts in (0, 3, 5)]
    found = {"largest_step": max(steps), "smallest_step": min(steps), "read": read_when_cancelled(20_000, 30_000)}
    hooks.undo()
    return found

results = [measured(), measured("finish-prefill", "draft-budget")]
importlib.import_module("tensorrt_llm.bindings.internal.testing").simulate_prefill_completion_only_use_for_testing = id
print("\\n" + json.dumps([*results, measured("finish-prefill")]))
"""


@pytest.mark.parametrize("host", [hosts.REAL])
def test_a_step_fits_and_a_cancelled_prompt_is_computed_whole_or_not_at_all(host):
    stock, ours, later_release = json.loads(hosts.python(host, WITH_AND_WITHOUT).stdout.splitlines()[-1])
    assert stock["largest_step"] > 8192 == ours["largest_step"] and ours["smallest_step"] > 8192 - 32
    assert stock["read"] == later_release["read"] == [8192, 0] and ours["read"] == [20_000, 0]


CHUNKED, REUSE = "enable_chunked_prefill: true\n", "kv_cache_config: {enable_block_reuse: true}\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host", "yaml", "engine", "hooks"),
    [
        pytest.param("real", CHUNKED + REUSE, "repair", {"finish-prefill", "draft-budget"}, marks=hosts.NEEDS_SOURCE),
        *((era, CHUNKED + REUSE, "repair", {"finish-prefill", "draft-budget"}) for era in "ABCD"),
        ("B", CHUNKED + REUSE, "no-speculation", {"finish-prefill"}),
        ("B", CHUNKED, "repair", {"draft-budget"}),
        ("B", REUSE, "repair", set()),
        ("B", CHUNKED + REUSE, "stock", set()),
    ],
)
def test_each_hook_is_applied_where_its_fault_can_arise(host, yaml, engine, hooks):
    with hosts.serve(host, "--harmony-engine", engine, yaml=yaml) as server:
        (worker,) = hosts.status(server)["workers"]
    applied = {name for name, hook in worker["hooks"].items() if hook["state"] == "applied"}
    assert applied & {"finish-prefill", "draft-budget"} == hooks
