"""The self-test, and the sampler audit on upstream's real sampler."""

import json
import sys
import time

import pytest

from support import hosts
from support.harmony import FINAL, NAMELESS_CALL, RECOVERABLE_CALL, SOUND_CALL, THINK, TOOLS, WANTS_ROME

PLAYING = """
from cpu_rig import model
from trtllm_harmony_fix.serving import self_test
self_test.TIME_LIMIT, script = {limit}, {script!r}
model._default_script = lambda prompt: dict(script, name=None)
healthy = model._continue
model._continue = lambda script, prefix: healthy(script, prefix) if prefix else script["first"]
from trtllm_harmony_fix.cli.serve import main; main()
"""


def test_self_test_runs_at_start_up(server):
    assert hosts.status(server)["self_test"]["result"] == "clean" and "Self-test: clean" in server.log()
    assert "never reported" not in server.log()


@pytest.mark.parametrize(
    ("script", "result", "says"),
    [
        ({"first": RECOVERABLE_CALL}, "damaged", "missing_message_token"),
        ({"first": NAMELESS_CALL, **WANTS_ROME}, "damaged", "missing_recipient"),
        ({"first": FINAL + "Sunny."}, "no_call", "made no call"),
        ({"first": SOUND_CALL, "step_seconds": 60}, "failed", "no reply within"),
        ({"first": THINK + " ".join(map(str, range(5000))), **WANTS_ROME}, "clean", "sound framing"),
    ],
)
@pytest.mark.slow
def test_self_test_gives_a_verdict_at_any_effort_and_without_speculation_only_warns(script, result, says):
    program = PLAYING.format(script=script, limit=0.05 if "step_seconds" in script else 60)
    with hosts.serve(
        "B", "--harmony-reasoning-effort", "high", command=[sys.executable, "-c", program], speculation=False
    ) as server:
        status = hosts.status(server)
        assert status["self_test"]["result"] == result and says in server.log()
        assert not any(status["counters"]["turns"].values())


DAMAGING = """
from cpu_rig import model
sound = model._default_script
is_damaged = lambda prompt: any(city in prompt.rpartition("<|start|>user")[2] for city in {cities})
model._default_script = lambda prompt: sound(prompt) | {{"damaged": {{"5": {output!r}}} if is_damaged(prompt) else {{}}}}
from trtllm_harmony_fix.cli.serve import main; main()
"""  # noqa: E501


@pytest.mark.slow
def test_a_few_damaged_probes_under_speculation_are_only_counted():
    program = DAMAGING.format(cities=["Rome", "Oslo"], output=RECOVERABLE_CALL)
    with hosts.serve("B", command=[sys.executable, "-c", program]) as server:
        assert "2 of 5 different requests were damaged" in hosts.status(server)["self_test"]["detail"]


@pytest.mark.slow
@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_most_probes_damaged_under_speculation_stop_the_start(host):
    env = {"RIG_SCRIPT": json.dumps({"damaged": {"5": RECOVERABLE_CALL}})}
    with pytest.raises(RuntimeError, match=r"exit status 1(?s:.*)were damaged.*--harmony-engine no-speculation"):
        hosts.serve(host, env=env).__enter__()


@pytest.mark.slow
def test_a_stock_engine_is_served_however_damaged():
    env = {"RIG_SCRIPT": json.dumps({"damaged": {"5": RECOVERABLE_CALL}})}
    with hosts.serve("B", "--harmony-engine", "stock", env=env) as server:
        assert hosts.status(server)["self_test"]["result"] == "damaged"


@pytest.mark.parametrize(
    "options", [{"yaml": "cache_transceiver_config: {backend: UCX}\n"}, {"env": {"TRTLLM_HARMONY_SKIP": "self-test"}}]
)
@pytest.mark.slow
def test_self_test_is_left_out(options):
    with hosts.serve("B", **options) as server:
        assert hosts.status(server)["self_test"]["result"] == "skipped"
        assert not (server.folder / "engine.jsonl").exists()


def test_audit_finds_the_real_sampler_sound(server):
    if server.host != "real":
        pytest.skip("the stand-in has no sampler")

    def audit():
        time.sleep(1.5)  # the worker reports once a second
        return hosts.status(server)["workers"][0]["audit"]

    before = audit()
    server.chat(server.script(first=SOUND_CALL), tools=TOOLS)
    server.chat(server.script(first=THINK + " ".join(map(str, range(99))), accepted=[3]), max_tokens=41)
    after = audit()
    assert (after["mismatches"], after["stopped_by"]) == (0, None)
    assert after["steps_by_accepted_tokens"]["4"] - before["steps_by_accepted_tokens"].get("4", 0) == 10
    assert 'trtllm_harmony_accepted_tokens_per_step{rank="0"} ' in server.http.get("/harmony/metrics").text


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.slow
def test_no_speculation_drops_the_setting(host):
    with hosts.serve(host, "--harmony-engine", "no-speculation") as server:
        server.chat(marker := server.script(first=SOUND_CALL), tools=TOOLS)
        (entry,) = server.engine_requests(marker)
        assert entry["steps"] == entry["generated"] and not hosts.status(server)["guard"]["speculation"]
