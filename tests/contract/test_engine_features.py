"""Features that need a server of their own, or that the rig's engine cannot play."""

import pytest

from support import hosts
from support.harmony import NAMELESS_CALL, RECOVERABLE_CALL, ROME, SOUND_CALL, TOOLS, WANTS_ROME

pytestmark = pytest.mark.slow
HANDS_OVER = "cache_transceiver_config: {backend: DEFAULT}\n"


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_upstreams_request_metrics_are_fed(host, stream):
    with hosts.serve(host, yaml="return_perf_metrics: true\nperf_metrics_max_requests: 8\n") as server:
        assert server.chat(server.script(first=SOUND_CALL), tools=TOOLS, stream=stream).calls
        assert len(server.http.get("/perf_metrics").json()) == 1


@pytest.fixture(scope="module", params=["", "num_postprocess_workers: 1\n"], ids=["plain", "workers"])
def late_server(request):
    with hosts.serve("B", yaml=request.param + HANDS_OVER) as server:
        yield server


def test_context_only_request_is_prefilled_and_nothing_more(late_server):
    marker = late_server.script(first=SOUND_CALL)
    reply = late_server.chat(marker, tools=TOOLS, max_tokens=1, disaggregated_params={"request_type": "context_only"})
    (entry,) = late_server.engine_requests(marker)
    assert (reply.finish, entry["disaggregated"], entry["streaming"]) == ("length", "context_only", False)


def test_generation_only_request_is_decoded_but_never_resubmitted(late_server, stream):
    fields = {"tools": TOOLS, "stream": stream, "disaggregated_params": {"request_type": "generation_only"}}
    assert late_server.chat(late_server.script(first=RECOVERABLE_CALL), **fields).calls == [["get_weather", ROME]]
    marker = late_server.script(first=NAMELESS_CALL, **WANTS_ROME)
    assert "missing_recipient" in late_server.chat(marker, **fields).error
    entries = hosts.eventually(lambda: late_server.engine_requests(marker))
    assert [entry["disaggregated"] for entry in entries] == ["generation_only"]


def test_ranked_choices_stay_in_one_request(late_server, stream):
    marker = late_server.script(first=RECOVERABLE_CALL)
    reply = late_server.chat(marker, tools=TOOLS, n=2, best_of=4, stream=stream)
    assert reply.finish == "tool_calls" and len(late_server.engine_requests(marker)) == 1
    assert reply.usage["completion_tokens"] == 2 * late_server.engine_requests(marker)[0]["generated"]


@pytest.mark.parametrize("host", ["D", hosts.REAL])
def test_a_turn_that_ends_on_a_stop_string_is_in_upstreams_metrics_too(host):
    with hosts.serve(host, yaml="return_perf_metrics: true\nperf_metrics_max_requests: 8\n") as server:
        for stream in (False, True):
            marker = server.script(answer="One STOP" + " and on" * 500, step_seconds=0.01)
            assert server.chat(marker, stop="STOP", stream=stream).content == "One "
        records = server.http.get("/perf_metrics").json()
        assert len(records) == 2 and all("server_first_token_time" in str(record) for record in records)


@pytest.fixture(params=["B", "D", hosts.REAL])
def server(request):
    with hosts.serve(request.param, yaml=HANDS_OVER) as running:
        yield running


def test_both_disaggregated_roles_read_the_same_prompt(server):
    marker = server.script(first=SOUND_CALL)
    body = {"model": "m", "messages": [{"role": "user", "content": marker}], "tools": TOOLS, "tool_choice": "required"}
    context = server.http.post(
        "/v1/chat/completions", json=body | {"disaggregated_params": {"request_type": "context_only"}}
    )
    tokens = context.json()["prompt_token_ids"]
    handover = context.json()["choices"][0].get("disaggregated_params", {}) | {"request_type": "generation_only"}
    role = {"disaggregated_params": handover, "prompt_token_ids": tokens}
    marker_two = server.script(**WANTS_ROME)
    server.chat(marker_two, tools=TOOLS, disaggregated_params=role["disaggregated_params"])
    first, second = (server.engine_requests(one)[0] for one in (marker, marker_two))
    assert first["prompt_tokens"] == tokens and first["prompt"].replace(marker, marker_two) == second["prompt"]
    usage = server.chat("Another text", tools=TOOLS, **role).usage
    assert usage["prompt_tokens"] == len(tokens) and "completion_tokens_details" not in usage
    assert [entry["prompt_tokens"] for entry in server.engine_requests(marker)] == [tokens, tokens]
