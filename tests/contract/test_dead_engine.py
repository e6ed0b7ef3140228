"""The server ends with its engine, starts again at once, and breaks no connection on its way out."""

import contextlib
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support import hosts
from support.harmony import THINK

pytestmark = pytest.mark.slow
ENDLESS = {"first": THINK + " ".join(map(str, range(3000))), "step_seconds": 0.05, "accepted": [0]}


def code_of(reply):
    error = json.loads(reply.error)
    return error.get("error", error)["code"]


def await_running(server, count):
    hosts.eventually(lambda: f"trtllm_harmony_requests_running {count}\n" in server.http.get("/harmony/metrics").text)


@pytest.mark.parametrize("host", hosts.ALL_HOSTS)
def test_a_dead_engine_fails_every_open_turn_and_ends_the_server(host):
    with hosts.serve(host, speculation=host != "B") as server, ThreadPoolExecutor() as pool:
        others = [pool.submit(server.chat, server.script(**ENDLESS), stream=stream) for stream in (False, True)]
        await_running(server, 2)
        replies = [server.chat(server.script(dies=2)), *(other.result() for other in others), server.chat("Hi")]
        assert [code_of(reply) for reply in replies] == ["engine_error"] * 4
        assert server.http.get("/health").status_code == 503
        assert server.process.wait(30) == 1 and "The engine is dead: the loop of rank 0 has ended" in server.log()


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_a_busy_engine_is_not_a_stalled_one(host):
    with hosts.serve(host, "--harmony-stall-seconds", "2") as server:
        assert server.chat(server.script(prefill_steps=30, step_seconds=0.1)).content == "Done."
        body = {"model": "m", "prompt": server.script(**ENDLESS), "max_tokens": 80}
        assert server.http.post("/v1/completions", json=body).status_code == 200
        assert code_of(server.chat(server.script(step_seconds=600))) == "engine_error"
        assert server.process.wait(30) == 1 and "--harmony-stall-seconds" in server.log()


def test_an_idle_engine_is_not_stalled_and_the_limit_can_be_off():
    with hosts.serve("B", "--harmony-stall-seconds", "1") as idle, hosts.serve("B", "--harmony-stall-seconds=0") as off:
        assert off.chat(off.script(first="<|channel|>final<|message|>Hi<|return|>", step_seconds=2.5)).content == "Hi"
        assert idle.chat("Hi").content == "Done."


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.parametrize("script", [{"dies": True}, {"refuse": "SM version 121 is not supported"}])
def test_an_engine_that_fails_the_self_test_stops_the_start(host, script):
    stopped = pytest.raises(RuntimeError, match=r"exit status 1(?s:.*)failed the self-test")
    with stopped, hosts.serve(host, env={"RIG_SCRIPT": json.dumps(script)}):
        pass


@pytest.mark.parametrize("host", [hosts.REAL])
def test_a_loop_that_spins_while_a_request_waits_is_stalled(host):
    """Without our check on `n`, as for a cause that nobody knows yet."""
    program = (
        "from trtllm_harmony_fix.serving import guard; guard.check_sequences = lambda *_: None\n"
        "from trtllm_harmony_fix.cli.serve import main; main()"
    )
    with hosts.serve(host, "--harmony-stall-seconds", "3", command=[sys.executable, "-c", program]) as server:
        for _ in range(30):
            with contextlib.suppress(httpx.TransportError):
                server.http.post("/v1/completions", json={"model": "m", "prompt": "Hi", "n": 5}, timeout=0.5)
        assert server.process.wait(5) == 1 and "--harmony-stall-seconds" in server.log()
        hosts.eventually(lambda: not server.processes())


@pytest.mark.parametrize("host", [hosts.REAL])
def test_a_killed_worker_leaves_none_of_its_own_processes_behind(host):
    with hosts.serve(host, "--num_postprocess_workers", "1") as server:
        os.kill(hosts.status(server)["workers"][0]["pid"], signal.SIGKILL)
        assert server.process.wait(30) == 1 and "the process of rank 0 has ended" in server.log()
        hosts.eventually(lambda: not server.processes())
