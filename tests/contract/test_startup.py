"""The self-test, and the sampler audit on upstream's real sampler."""

import pytest

from support import hosts
from support.harmony import SOUND_CALL, THINK, TOOLS

SELF_TEST = """
import asyncio
from cpu_rig import model
from support.harmony import *
from tensorrt_llm.llmapi.llm import LLM
from trtllm_harmony_fix.hooks.server import self_test, state

async def result(output, **script):
    model.plan = lambda prompt: ({"name": None, **script}, "", model.encode(output))
    await self_test._run_and_log(type("Server", (), {"generator": LLM("gpt-oss")}))
    return state.STATE.self_test["result"]

assert asyncio.run(result(RECOVERABLE_CALL)) == asyncio.run(result(NAMELESS_CALL)) == "damaged"
assert asyncio.run(result(FINAL + "Sunny.")) == "no_call"
assert asyncio.run(result(SOUND_CALL, error_at_step=2)) == "failed"
self_test.TIME_LIMIT = 0.05
assert asyncio.run(result(SOUND_CALL, step_seconds=60)) == "failed"
"""


def test_self_test_runs_at_start_up(server):
    assert hosts.status(server)["self_test"]["result"] == "clean" and "Self-test: clean" in server.log()
    assert "never reported" not in server.log()


def test_self_test_only_warns():
    assert "missing_message_token" in hosts.python("B", SELF_TEST).stderr


@pytest.mark.parametrize(
    "options", [{"yaml": "cache_transceiver_config: {backend: UCX}\n"}, {"env": {"TRTLLM_HARMONY_SKIP": "self-test"}}]
)
def test_self_test_is_left_out(options):
    with hosts.serve("B", **options) as server:
        assert hosts.status(server)["self_test"]["result"] == "skipped"
        assert not (server.folder / "engine.jsonl").exists()


def test_audit_finds_the_real_sampler_sound(server):
    if server.host != "real":
        pytest.skip("the stand-in has no sampler")
    before = hosts.status(server)["workers"][0]["audit"]
    server.chat(server.script(first=SOUND_CALL), tools=TOOLS)
    server.chat(server.script(first=THINK + " ".join(map(str, range(99))), accepted=[3]), max_tokens=41)
    after = hosts.status(server)["workers"][0]["audit"]
    assert (after["mismatches"], after["stopped_by"]) == (0, None)
    assert after["steps_by_accepted_tokens"]["4"] - before["steps_by_accepted_tokens"].get("4", 0) == 10
    assert 'trtllm_harmony_accepted_tokens_per_step{rank="0"} ' in server.http.get("/harmony/metrics").text


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_no_speculation_drops_the_setting(host):
    with hosts.serve(host, "--harmony-engine", "no-speculation") as server:
        server.chat(marker := server.script(first=SOUND_CALL), tools=TOOLS)
        (entry,) = server.engine_requests(marker)
        assert entry["steps"] == entry["generated"] and not hosts.status(server)["guard"]["speculation"]
