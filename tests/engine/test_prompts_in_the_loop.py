"""Prompts on TensorRT-LLM's real loop: beside running requests, cancelled half read, and open at a shutdown."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from cpu_rig import model
from support import hosts
from trtllm_harmony_fix.hooks.in_worker import finish_prefill
from trtllm_harmony_fix.hooks.patcher import Patcher

pytestmark = pytest.mark.slow
real = pytest.mark.parametrize("host", [hosts.REAL])
CHUNKED, REUSE = "enable_chunked_prefill: true\n", "kv_cache_config: {enable_block_reuse: true}\n"
SMALL_STEPS = ("--max_num_tokens", "1024")
TALK = "word " * 200


def prompt(marker, length):
    return (model.encode(marker) + [11] * length)[:length]


def complete(server, prompts, max_tokens=20, **options):
    body = {"model": "gpt-oss", "prompt": prompts, "max_tokens": max_tokens}
    return server.http.post("/v1/completions", json=body, **options)


def beside_a_request_that_has_just_been_read(server, length):
    """After a request that ended by length, the loop has no earlier step to finish, which would fill in the drafts."""
    assert complete(server, prompt(server.script(first=TALK), 50), max_tokens=1).status_code == 200
    first, second = server.script(first=TALK, prefill_seconds=0.005), server.script(first=TALK)
    return complete(server, [prompt(first, 100), prompt(second, length)])


@real
@pytest.mark.parametrize("yaml", ["", CHUNKED], ids=["whole", "chunked"])
def test_a_nearly_full_prompt_and_a_running_request_are_both_served(host, yaml):
    with hosts.serve(host, *SMALL_STEPS, yaml=yaml) as server:
        for length in (1018, 1019, 1021, 1023, 1024):
            response = beside_a_request_that_has_just_been_read(server, length)
            assert response.json()["usage"]["completion_tokens"] == 40


@real
def test_without_the_hook_that_prompt_ends_the_loop(host):
    with hosts.serve(host, *SMALL_STEPS, "--harmony-skip", "draft-budget") as server:
        with contextlib.suppress(httpx.TransportError):
            beside_a_request_that_has_just_been_read(server, 1021)
        assert "total_num_tokens (1027) should be less than or equal to max_num_tokens" in server.log()


@real
def test_short_requests_that_never_stop_coming_do_not_starve_a_full_prompt(host):
    with hosts.serve(host, *SMALL_STEPS) as server, ThreadPoolExecutor(3) as pool:
        marker, statuses, is_over = server.script(first=TALK, step_seconds=0.01), [], []

        def keep_asking(max_tokens):
            while not is_over:
                statuses.append(complete(server, prompt(marker, 50), max_tokens).status_code)

        askers = [pool.submit(keep_asking, max_tokens) for max_tokens in (50, 70, 110)]
        try:
            hosts.eventually(lambda: len(statuses) > 3)
            assert complete(server, prompt(server.script(first=TALK), 1024)).status_code == 200
        finally:
            is_over.append(True)
        assert [asker.result() for asker in askers] == [None] * 3 and set(statuses) == {200}


def abandon_in_mid_prompt(server, marker):
    text = marker + "word " * 10_000
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": text}]}, timeout=1.5)
    return text


@real
@pytest.mark.parametrize(("flags", "is_spoilt"), [([], False), (["--harmony-skip", "finish-prefill"], True)])
def test_a_retry_of_an_abandoned_prompt_reads_only_what_was_computed(host, flags, is_spoilt):
    with hosts.serve(host, *SMALL_STEPS, *flags, yaml=CHUNKED + REUSE) as server:
        marker = server.script(answer="Right.", prefill_seconds=0.0005)
        text = abandon_in_mid_prompt(server, marker)
        hosts.eventually(lambda: server.engine_requests(marker))
        server.chat(text)
        abandoned, retry = hosts.eventually(lambda: (both := server.engine_requests(marker))[1:] and both)
        assert abandoned["finish"] == "CANCELLED" and retry["cached_tokens"] > 10_000
        assert bool(retry["spoilt_tokens"]) == is_spoilt


@real
def test_sigterm_with_an_abandoned_prompt_lets_the_workers_end_by_themselves(host):
    with hosts.serve(host, *SMALL_STEPS, yaml=CHUNKED + REUSE) as server:
        abandon_in_mid_prompt(server, marker := server.script(answer="Late.", prefill_seconds=0.001))
        server.process.terminate()
        server.process.wait(40)
        hosts.eventually(lambda: not server.processes())
        (entry,) = server.engine_requests(marker)
        assert (entry["finish"], entry["generated"]) == ("CANCELLED", 0) and "without waiting" not in server.log()


def test_a_release_that_stores_only_computed_blocks_cancels_at_once(monkeypatch):
    monkeypatch.setattr(finish_prefill.Upstream, "stores_only_computed_blocks", id, raising=False)
    monkeypatch.setattr(finish_prefill, "locate", lambda _: pytest.fail("it was patched"))
    finish_prefill.install(Patcher())


ALWAYS = {"finish-shutdown", "request-errors"}
FOR_REUSED_CHUNKS = {"finish-prefill", "step-budget", *ALWAYS}


@pytest.mark.parametrize(
    ("host", "yaml", "engine", "hooks"),
    [
        pytest.param("real", CHUNKED + REUSE, "repair", {"draft-budget", *FOR_REUSED_CHUNKS}, marks=hosts.NEEDS_SOURCE),
        *((era, CHUNKED + REUSE, "repair", {"draft-budget", *FOR_REUSED_CHUNKS}) for era in "AB"),
        *((era, CHUNKED + REUSE, "repair", FOR_REUSED_CHUNKS) for era in "CD"),  # they count the drafts themselves
        ("B", CHUNKED + REUSE, "no-speculation", FOR_REUSED_CHUNKS),
        ("B", "", "repair", {"draft-budget", *ALWAYS}),
        ("B", REUSE, "no-speculation", {"step-budget", *ALWAYS}),
        ("B", "num_postprocess_workers: 1\n", "no-speculation", {"postprocess-errors", *ALWAYS}),
        ("B", CHUNKED + REUSE, "stock", set()),
    ],
)
def test_each_hook_is_applied_where_its_fault_can_arise(host, yaml, engine, hooks):
    with hosts.serve(host, "--harmony-engine", engine, yaml=yaml) as server:
        (worker,) = hosts.status(server)["workers"]
    applied = {name for name, hook in worker["hooks"].items() if hook["state"] == "applied"}
    assert applied - {"kernel-repair", "sampler-audit", "release-weights"} == hooks
