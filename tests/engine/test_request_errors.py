"""One request's error fails that request alone, and a hook's error fails none."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support import faulty_worker, hosts
from support.harmony import SOUND_CALL, TOOLS

pytestmark = [pytest.mark.slow, hosts.NEEDS_SOURCE]
LONG_ANSWER = "<|channel|>final<|message|>" + "word " * 300 + "end<|return|>"


@pytest.fixture(scope="module", params=[0, 2], ids=["no-postprocess-workers", "postprocess-workers"])
def server(request):
    command, yaml = [sys.executable, faulty_worker.__file__], f"num_postprocess_workers: {request.param}\n"
    with hosts.serve("real", command=command, yaml=yaml + "kv_cache_config: {enable_block_reuse: true}\n") as server:
        server.has_postprocess_workers = bool(request.param)
        yield server


@contextlib.contextmanager
def others_are_served(server):
    """One runs meanwhile. Two follow, so that each postprocess worker gets one."""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.chat, server.script(first=LONG_ANSWER, step_seconds=0.01), stream=True)
        hosts.eventually(lambda: hosts.status(server)["requests_running"])
        yield
        assert running.result().content == "word " * 300 + "end"
    for _ in range(2):
        assert server.chat(server.script(first=SOUND_CALL), tools=TOOLS).calls


def complete(server, prompt, **fields):
    return server.http.post("/v1/completions", json={"model": "gpt-oss", "prompt": prompt, "max_tokens": 99} | fields)


@pytest.mark.parametrize(
    ("prompt", "fields", "says"),
    [
        ([999999], {}, "out of range"),
        ([999999], {"n": 3, "temperature": 1}, "out of range"),
        ([[999999], [999998], [11]], {}, "out of range"),
        ([11, 12], {"echo": True}, "can only concatenate"),
        (faulty_worker.UNWELCOME_PROMPT, {}, "an unwelcome prompt"),
    ],
    ids=["token", "choices", "prompts", "in-the-postprocessor", "on-submitting"],
)
def test_on_upstreams_route(server, prompt, fields, says):
    with others_are_served(server):
        response = complete(server, prompt, **fields)
        assert response.status_code == 400 and says in response.text


@pytest.mark.parametrize("stream", [False, True])
def test_on_our_route(server, stream):
    with others_are_served(server):
        assert "engine_error" in server.chat(server.script(first=LONG_ANSWER, error_at_step=3), stream=stream).error


def test_a_postprocessor_that_raises_in_mid_stream(server):
    if not server.has_postprocess_workers:
        pytest.skip("the postprocessor runs in the server")
    marker = server.script(first=f"word {faulty_worker.UNWELCOME_TEXT}" + " word" * 80, accepted=[0])
    with others_are_served(server), pytest.raises(httpx.RemoteProtocolError):
        complete(server, marker, stream=True)
    assert "an unwelcome text" in server.log()


def test_a_hook_that_raises_in_the_loop_is_logged_once_and_reported(server):
    assert server.chat(server.script(first=SOUND_CALL), tools=TOOLS).calls
    failed = {"state": "failed", "detail": "ZeroDivisionError: division by zero"}
    for name in ("draft-budget", "step-budget", "finish-shutdown"):
        hosts.eventually(lambda name=name: hosts.status(server)["workers"][0]["hooks"][name] == failed)
        assert server.log().count(f"The hook {name} failed") == 1
