"""What a turn tells of itself: `timings`, the metrics and its line in the log."""

import contextlib
import http.client
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import hosts
from support.conversations import LIKE_A_RECIPE
from support.harmony import NAMELESS_CALL, TOOLS, WANTS_ROME

CHAT = "/v1/chat/completions"
WORDS = " ".join(map(str, range(40)))


def ask(marker, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": marker}], **fields}


def timings(server, marker, stream, **fields):
    if not stream:
        return server.http.post(CHAT, json=ask(marker, **fields)).json()["timings"]
    *earlier, last = server.chat(marker, stream=True, **fields).chunks
    assert not any("timings" in chunk for chunk in earlier)
    return last["timings"]


def tokens_handed_over(server, request):
    """Era A strips the answer's stop token without a trace."""
    return request["generated"] - (server.host == "A")


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/harmony/metrics").text)
    return {
        (sample.name.removeprefix("trtllm_harmony_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_timings_have_the_keys_of_llama_cpp(server, stream):
    marker = server.script(answer=WORDS, accepted=[2], step_seconds=0.002)
    given = timings(server, marker, stream)
    (request,) = server.engine_requests(marker)
    assert (given["cache_n"], given["prompt_n"]) == (0, len(request["prompt_tokens"]))
    assert given["predicted_n"] == tokens_handed_over(server, request)
    assert given["predicted_ms"] > 2 * (request["steps"] - 4)
    for phase in ("prompt", "predicted"):
        assert given[f"{phase}_per_token_ms"] == pytest.approx(given[f"{phase}_ms"] / given[f"{phase}_n"])
        assert given[f"{phase}_per_second"] == pytest.approx(1000 / given[f"{phase}_per_token_ms"])
    assert given["draft_n"] == 5 * (request["steps"] - 1)
    assert request["generated"] - request["steps"] - given["draft_n_accepted"] in (0, 1)  # the stop token may go


@pytest.mark.parametrize("include_usage", [False, True])
def test_timings_are_on_the_last_chunk_whatever_becomes_of_usage(server, include_usage):
    assert timings(server, server.script(), True, stream_options={"include_usage": include_usage})["predicted_n"]


def test_the_metrics_count_what_usage_does(server):
    before, reply = metrics(server), server.chat(server.script(answer=WORDS), n=2)
    added = {key: value - before.get(key, 0) for key, value in metrics(server).items()}
    assert added["prompt_tokens_total",] == reply.usage["prompt_tokens"]
    assert added["generated_tokens_total",] == reply.usage["completion_tokens"]
    for name in ("time_to_first_token_seconds", "time_per_output_token_seconds"):
        assert added[f"{name}_count",] == added[f"{name}_bucket", "+Inf"] == 2 and added[f"{name}_sum",] > 0


def test_running_requests_are_counted(server):
    hosts.eventually(lambda: metrics(server)["requests_running",] == 0)
    with server.http.stream("POST", CHAT, json=ask(server.script(answer=WORDS, step_seconds=0.2), stream=True)):
        assert metrics(server)["requests_running",] == 1
    hosts.eventually(lambda: metrics(server)["requests_running",] == 0)


def test_a_turn_logs_one_line_with_the_clients_id(server, stream):
    given = f'trace-{stream} "x" outcome=%s'
    marker = server.script(answer="Secretville")
    response = server.http.post(CHAT, json=ask(marker, stream=stream), headers={"X-Request-Id": given})
    assert response.headers["x-request-id"] == given
    (line,) = [line for line in server.log().splitlines() if f"trace-{stream}" in line]
    (request,) = server.engine_requests(marker)
    assert line.partition("request=")[2].split()[0] in response.text and "Secretville" not in server.log()
    assert f" outcome=clean resumes=0 route={CHAT} prompt_tokens={len(request['prompt_tokens'])} " in line
    assert f" cached_tokens=0 generated_tokens={tokens_handed_over(server, request)} first_token_ms=" in line
    assert line.endswith(f' x_request_id="trace-{stream} \\"x\\" outcome=%s"')


def test_an_error_echoes_the_clients_id(server):
    response = server.http.post("/v1/messages", json={}, headers={"X-Request-Id": "mine"})
    assert (response.status_code, response.headers["x-request-id"]) == (400, "mine")


@pytest.mark.slow
def test_cached_tokens_allow_for_a_resume_that_read_the_prompt_again():
    """A kernel that is left defective spoils the cache, so a resume must not use it."""
    with hosts.serve("B", "--harmony-engine", "stock", yaml=LIKE_A_RECIPE) as server:
        server.chat(server.script(), tools=TOOLS)
        reply = server.chat(marker := server.script(first=NAMELESS_CALL, **WANTS_ROME), tools=TOOLS)
        first, resumed = server.engine_requests(marker)
    assert first["cached_tokens"] > resumed["cached_tokens"] == reply.usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
def test_half_an_upload_is_no_running_request(server, path):
    """Reading ahead waits for that count to be 0."""
    marker = server.script(answer=WORDS, step_seconds=0.2)
    body = json.dumps(ask(marker) if path == CHAT else {"model": "m", "prompt": marker, "max_tokens": 99}).encode()
    hosts.eventually(lambda: metrics(server)["requests_running",] == 0)
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as upload:
        upload.request("POST", path, body[:9], {"content-type": "application/json", "content-length": str(len(body))})
        assert server.chat(server.script()).finish == "stop"
        hosts.eventually(lambda: metrics(server)["requests_running",] == 0)
        upload.send(body[9:])
        hosts.eventually(lambda: metrics(server)["requests_running",] == 1)
    hosts.eventually(lambda: metrics(server)["requests_running",] == 0)


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages"])
def test_a_stream_tells_nginx_not_to_buffer_it(server, path):
    marker = server.script()
    body = {"model": "m", "input": marker} if path == "/v1/responses" else ask(marker, max_tokens=99)
    assert server.http.post(path, json=body | {"stream": True}).headers["x-accel-buffering"] == "no"


def test_a_request_to_compact_is_told_the_way_on(server):
    response = server.http.post("/v1/responses/compact", json={"model": "m", "input": "Hi"})
    assert response.status_code == 400 and "connect" in response.json()["error"]["message"]


def test_the_start_states_the_limit_that_is_enforced(server):
    """This server has no chunked prefill."""
    assert "A conversation can have 8192 tokens, set by the max_num_tokens" in server.log()
    assert "maximum context length is 8192 tokens" in server.chat(" word" * 8192).error
