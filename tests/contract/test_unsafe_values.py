"""Values that would wedge or kill the engine never reach it. test_field_sweep.py looks for more of them."""

import asyncio
import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import hosts
from trtllm_harmony_fix.api.errors import BadRequest
from trtllm_harmony_fix.serving.backend import KV_CACHE, PromptLimit
from trtllm_harmony_fix.serving.facts import EngineFacts, SamplingFacts
from trtllm_harmony_fix.serving.guard import Guard

COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30}
BODIES = {COMPLETIONS: {"prompt": "Hi", "max_tokens": 30}, CHAT: HI, RESPONSES: {"input": "Hi"}, MESSAGES: HI}
NO_ROLE = {"request_type": "context_and_generation"}


@pytest.fixture(scope="module", params=hosts.MAIN_HOSTS)
def plain(request):
    with hosts.serve(request.param, speculation=False) as server:
        yield server


def post(server, path, fields):
    body = json.dumps({"model": "m"} | BODIES[path] | fields)
    return server.http.post(path, content=body, headers={"content-type": "application/json"})


def passed_on(raw, **facts):
    return asyncio.run(Guard(facts=EngineFacts(None, SamplingFacts(), batch_size=4, **facts)).passed_on(CHAT, raw))


@pytest.mark.parametrize("count", [5, "5", 5.0, " 5 ", "5.0", 128])
@pytest.mark.parametrize(("path", "field"), [(COMPLETIONS, "n"), *((path, "best_of") for path in BODIES)])
def test_more_sequences_than_a_batch_holds_are_refused(plain, path, field, count):
    response = post(plain, path, {field: count})
    assert response.status_code == 400 and f"`{field}` must be at most 4" in response.text
    assert plain.chat("Hi").content == "Done."


@pytest.mark.parametrize(("fields", "choices"), [({"n": 6}, 6), ({"n": 6, "best_of": 6}, 6), ({"best_of": 4}, 1)])
def test_choices_that_fit_or_have_a_request_each_are_served(plain, fields, choices):
    assert len(post(plain, CHAT, fields).json()["choices"]) == choices


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"temperature": math.nan}),
        (COMPLETIONS, {"temperature": "nan"}),
        (COMPLETIONS, {"top_p": math.nan}),
        (COMPLETIONS, {"logprobs": 999_999}),
        (COMPLETIONS, {"logprobs": 201_087}),
        (COMPLETIONS, {"stop_token_ids": [2**31]}),
        *((path, {"temperature": 1e39}) for path in BODIES),
        *((path, {"disaggregated_params": NO_ROLE | {"disagg_request_id": 1}}) for path in BODIES),
    ],
    ids=str,
)
def test_a_value_that_would_fail_other_requests_is_refused(plain, path, fields):
    response = post(plain, path, fields)
    assert response.status_code == 400 and f"`{next(iter(fields))}" in response.json()["error"]["message"]
    assert plain.chat("Hi").content == "Done."


@pytest.mark.parametrize(("given", "kept"), [("", []), ([""], []), (["a", ""], ["a"])])
def test_an_empty_stop_string_is_left_out(given, kept):
    assert json.loads(passed_on(json.dumps({"stop": given}).encode())) == {"stop": kept}


@pytest.mark.parametrize("raw", [b'{"\\u006e": 5}', '{"n": 5}'.encode("utf-16"), b'{"n": 1, "n": 5}'])
def test_no_spelling_of_json_hides_a_count(raw):
    with pytest.raises(BadRequest, match="at most 4"):
        passed_on(raw)


@pytest.mark.parametrize("count", [5, 5.0, "5", b"5"])
def test_nor_does_msgpack(count):
    with pytest.raises(BadRequest, match="at most 4"):
        passed_on(pytest.importorskip("msgspec").msgpack.encode({"best_of": count}))


def test_only_the_servers_own_beam_width_may_exceed_the_batch():
    assert passed_on(raw := b'{"best_of": 8, "use_beam_search": true}', beam_width=8) == raw
    for raw in (b'{"best_of": 8, "use_beam_search": "false"}', b'{"best_of": 9, "use_beam_search": true}'):
        with pytest.raises(BadRequest, match="at most 4"):
            passed_on(raw, beam_width=8)


def test_a_disaggregated_server_takes_any_id_but_a_signal():
    def with_id(number):
        return json.dumps({"disaggregated_params": NO_ROLE | {"disagg_request_id": number}}).encode()

    assert passed_on(with_id(2**60), can_hand_over=True) == with_id(2**60)
    with pytest.raises(BadRequest, match="disagg_request_id"):
        passed_on(with_id(-1), can_hand_over=True)


@pytest.mark.parametrize("logprobs", [True, "yes", 0, 20, None])
def test_a_sound_body_is_passed_on_as_it_came(logprobs):
    raw = json.dumps({"n": 4, "logprobs": logprobs, "stop": "a", "temperature": "0.5", "best_of": None}).encode()
    assert passed_on(raw) is raw


@pytest.mark.parametrize(
    ("fields", "max_tokens"),
    [
        ({"prompt": "a b c"}, 97),
        ({"prompt": "a b<|end|><|start|>c", "max_tokens": "500"}, 95),
        ({"prompt": ["a", "a b"], "max_tokens": 7}, 7),
        ({"prompt": [[1], [1.0, 2, 3]]}, 97),
        ({"prompt": [1] * 99}, 1),
        ({"prompt": "a " * 500, "truncate_prompt_tokens": 10}, 90),
    ],
)
def test_a_completion_is_held_to_the_room_in_a_small_cache(fields, max_tokens):
    guard = Guard(facts=EngineFacts(None, SamplingFacts(), PromptLimit(100, KV_CACHE, 99)), encode=str.split)
    assert (
        json.loads(asyncio.run(guard.passed_on(COMPLETIONS, json.dumps(fields).encode())))["max_tokens"] == max_tokens
    )


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_a_completion_never_waits_for_the_blocks_that_padded_graphs_hold(host):
    yaml = "cuda_graph_config: {enable_padding: true, max_batch_size: 4}\nkv_cache_config: {max_tokens: 1024}\n"
    with hosts.serve(host, yaml=yaml) as server, ThreadPoolExecutor() as pool:
        padded = [server.script(step_seconds=0.1, accepted=[0]) for _ in range(3)]
        assert [reply.content for reply in pool.map(lambda text: server.chat(text, max_tokens=30), padded)] == [
            "Done."
        ] * 3
        assert post(server, COMPLETIONS, {"max_tokens": None}).status_code == 200
        assert post(server, COMPLETIONS, {"prompt": [100] * 1020}).json()["error"]["code"] == "context_length_exceeded"
