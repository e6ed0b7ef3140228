"""`"speculation": false`, from the request's body to the tokens that each step keeps."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import hosts
from support.harmony import NAMELESS_CALL, SOUND_CALL, TOOLS, WANTS_ROME

pytestmark = pytest.mark.slow

FLAG, OFF = "--harmony-per-request", {"speculation": False}
CHAT, RESPONSES, MESSAGES, COMPLETIONS = ROUTES = [
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/completions",
]
REUSE = "kv_cache_config:\n  enable_block_reuse: true\n"
MTP = "speculative_config:\n  decoding_type: MTP\n  num_nextn_predict_layers: 3\n"
SAYS = {"reasoning": "One two three four five six.", "answer": "Seven eight nine ten eleven twelve."}
REAL = pytest.param("real", marks=[hosts.NEEDS_SOURCE, pytest.mark.slow])


def body_for(route, text):
    said = {"messages": [{"role": "user", "content": text}], "max_tokens": 60}
    return {"model": "m"} | {RESPONSES: {"input": text}, COMPLETIONS: {"prompt": text, "max_tokens": 60}}.get(
        route, said
    )


def ask(server, route, script=SAYS, status=200, **fields):
    marker = server.script(**script)
    response = server.http.post(route, json=body_for(route, marker) | fields)
    assert response.status_code == status, response.text
    return marker


def took_drafts(server, marker, count=1):
    hosts.eventually(lambda: len(server.engine_requests(marker)) == count)
    return [entry["steps"] < entry["generated"] for entry in server.engine_requests(marker)]


def refusal(server, route, value=False):
    response = server.http.post(route, json=body_for(route, "Hi") | {"speculation": value})
    assert response.status_code == 400, response.text
    assert ("type" in response.json()) == (route == MESSAGES)  # each dialect's shape
    return response.json()["error"]["message"]


@pytest.fixture(scope="module", params=["B", "D", REAL])
def server(request):
    with hosts.serve(request.param, FLAG, yaml=REUSE) as running:
        yield running


@pytest.fixture
def other_model(tmp_path):
    config = json.loads((hosts.TESTS / "rig" / "model" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "qwen3"}))
    return tmp_path


@pytest.mark.parametrize("route", ROUTES)
def test_only_the_marked_request_goes_without_drafts(server, route, stream):
    script, asked = SAYS | {"step_seconds": 0.003}, [{}, OFF, {"speculation": True}, OFF, {"speculation": None}]
    streamed = {"stream": True} if stream else {}
    with ThreadPoolExecutor(len(asked)) as pool:
        markers = list(pool.map(lambda fields: ask(server, route, script, **fields, **streamed), asked))
    assert [took_drafts(server, marker) for marker in markers] == [[True], [False], [True], [False], [True]]
    assert len({server.engine_requests(marker)[0]["generated"] for marker in markers}) == 1


def test_resumes_and_choices_keep_the_mark_and_the_cache(server):
    marker = server.script(first=NAMELESS_CALL, **WANTS_ROME)
    assert server.chat(marker, tools=TOOLS, **OFF).calls and took_drafts(server, marker, 2) == [False, False]
    assert len({entry["salt"] for entry in server.engine_requests(marker)}) == 1
    assert took_drafts(server, ask(server, CHAT, n=3, temperature=1, **OFF), 3) == [False] * 3


def test_it_reuses_its_own_blocks_and_nobody_elses(server):
    def reuses(**fields):
        server.chat(marker, tools=TOOLS, **fields)
        entry = server.engine_requests(marker)[-1]
        return entry["cached_tokens"] == len(entry["prompt_tokens"]) - 1

    marker = server.script(first=SOUND_CALL, **WANTS_ROME)
    ways = [{}, OFF, {"cache_salt": "a"}, OFF | {"cache_salt": "a"}, OFF | {"cache_salt": "b"}]
    assert [reuses(**way) for way in ways * 2] == [False] * 5 + [True] * 5


def test_a_clients_salt_is_never_taken_for_the_mark(server):
    marked, lookalike = ask(server, CHAT, **OFF), ask(server, CHAT, cache_salt="no-speculation:")
    assert took_drafts(server, lookalike) == [True]
    assert server.engine_requests(marked)[0]["salt"] != server.engine_requests(lookalike)[0]["salt"]


def test_the_mark_does_not_outlive_its_request_on_a_connection(server):
    for route in ROUTES:
        padded = json.dumps(body_for(COMPLETIONS, "Hi") | OFF) + " " * 300_000  # so that uvicorn pauses its reading
        assert server.http.post(COMPLETIONS, content=padded, headers={"content-type": "application/json"}).is_success
        assert took_drafts(server, ask(server, route)) == [True]


@pytest.mark.parametrize("route", ROUTES)
def test_the_field_is_true_or_false(server, route):
    assert {refusal(server, route, value) for value in (0, "false", {})} == {"`speculation` must be true or false."}


def test_the_status_says_that_it_is_in_place(server):
    status = hosts.status(server)
    assert status["per_request"] == {"available": True, "reason": None} and "accept no drafted token" in server.log()
    assert status["workers"][0]["hooks"]["per-request"]["state"] == "applied"


@pytest.mark.parametrize("host", ["A", "C", REAL])
def test_another_model_under_mtp_on_upstreams_own_routes(host, other_model):
    with hosts.serve(host, FLAG, model=other_model, yaml=MTP + REUSE) as server:
        for route in (CHAT, RESPONSES, COMPLETIONS):
            # 1.3.0rc3's own Responses asks for log probabilities, which its MTP sampler fails on. Told not to, it runs
            # the request, and then cannot build the reply.
            more = {"top_logprobs": None, "status": 400 if host == "real" else 200} if route == RESPONSES else {}
            markers = [ask(server, route, **fields, **more) for fields in ({}, OFF, {"speculation": True})]
            assert [took_drafts(server, marker) for marker in markers] == [[True], [False], [True]]
        markers = [ask(server, CHAT, cache_salt=salt, **fields) for salt in "aab" for fields in ({}, OFF)]
        assert [took_drafts(server, marker) for marker in markers] == [[True], [False]] * 3
        assert len({server.engine_requests(marker)[0]["salt"] for marker in markers}) == 4
        assert list(hosts.status(server)["workers"][0]["hooks"]) == ["per-request"]


@pytest.mark.parametrize("host", ["B", REAL])
def test_without_the_flag_false_is_refused_and_nothing_is_installed(host):
    with hosts.serve(host) as server:
        for route in ROUTES:
            assert FLAG in refusal(server, route)
            assert took_drafts(server, ask(server, route, speculation=True)) == [True]
        assert "per-request" not in hosts.status(server)["workers"][0]["hooks"]


@pytest.mark.parametrize("flags", [[], [FLAG, "--harmony-engine", "no-speculation"]])
def test_with_no_speculation_false_is_fine_and_shares_the_cache(flags):
    with hosts.serve("B", *flags, speculation=bool(flags)) as server:
        assert {server.engine_requests(ask(server, route, **OFF))[0]["salt"] for route in ROUTES} == {None}


def test_it_works_with_the_kernel_left_as_it_is():
    with hosts.serve("B", FLAG, "--harmony-engine", "stock") as server:
        assert took_drafts(server, ask(server, CHAT, **OFF)) == [False]


@pytest.mark.parametrize(
    ("flags", "options", "says"),
    [
        (["--harmony-skip", "per-request"], {}, "needs the hook per-request"),
        (["--harmony-skip", "worker-entry", "--harmony-engine", "stock"], {}, "needs the hook worker-entry"),
        ([], {"yaml": "speculative_config: {decoding_type: NGram}"}, "one-model Eagle3 or MTP"),
        ([], {"yaml": "speculative_config: {decoding_type: Eagle, eagle3_one_model: false}"}, "one-model"),
        ([], {"yaml": MTP + "  use_relaxed_acceptance_for_thinking: true"}, "use_relaxed_acceptance"),
        ([], {"yaml": "kv_cache_config: {use_kv_cache_manager_v2: true}"}, "use_kv_cache_manager_v2"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (["--tp_size", "2", "--harmony-engine", "stock"], {}, "rank 1 has not reported"),
                ([], {"env": {"STANDIN_ACCEPTANCE": "no-salt"}}, "not in place on engine rank 0 (AttributeError"),
                ([], {"env": {"STANDIN_ACCEPTANCE": "elsewhere"}}, "no step of the engine has gone through"),
            ]
        ),
    ],
)
def test_where_it_cannot_be_honoured_it_is_refused_and_the_rest_is_served(flags, options, says):
    with hosts.serve("B", FLAG, *flags, **options) as server:
        assert all(says in refusal(server, route) for route in ROUTES)
        assert says in server.log() and says in hosts.status(server)["per_request"]["reason"]
        assert took_drafts(server, ask(server, CHAT)) == [True]
