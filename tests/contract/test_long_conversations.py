"""The model keeps its plan, and a request waits only for its own tokens, whatever the client."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import hosts
from support.conversations import (
    LIKE_A_RECIPE,
    Chat,
    Messages,
    Responses,
    loop_script,
    plan,
    tokens_waited_for,
    wait_until_read_ahead,
)
from support.harmony import NEXT, ROME, SAY, THINK, WANTS_ROME, header, json_schema

pytestmark = pytest.mark.slow
ROUTES = pytest.mark.parametrize("route", [Chat, Responses, Messages])
KEYS = ("the-first-key-of-two", "the-second-key-of-two")
PAGE = " ".join(map(str, range(700)))  # about 1,400 tokens
LONGER_THAN_THE_PAUSE = 0.5


@pytest.fixture(
    scope="module",
    params=[("B", 0), ("D", 1), pytest.param(("real", 1), marks=hosts.NEEDS_SOURCE)],
    ids=lambda param: param[0],
)
def server(request):
    host, workers = request.param
    yaml = f"{LIKE_A_RECIPE}num_postprocess_workers: {workers}\nmax_seq_len: 20000\n"
    with hosts.serve(host, "--harmony-api-key", ",".join(KEYS), yaml=yaml) as running:
        running.http.headers["x-api-key"] = KEYS[0]
        yield running


@pytest.fixture
def talk(server):
    return lambda route=Chat, **fields: route(server, **{"key": KEYS[0]} | fields)


def counters(server):
    return hosts.status(server)["counters"]


def assert_each_holds_the_last_and_its_output(requests):
    for earlier, later in itertools.pairwise(requests):
        assert later["cached_tokens"] == len(earlier["prompt_tokens"]) + earlier["generated"] - 1


@ROUTES
@pytest.mark.parametrize("returns_reasoning", [False, True])
def test_each_prompt_of_a_loop_extends_the_last_and_its_output(server, talk, route, stream, returns_reasoning):
    marker, before = loop_script(server, 3), counters(server)["reasoning_restored"]
    talk(route, stream=stream, returns_reasoning=returns_reasoning).say(marker)
    requests = server.engine_requests(marker)
    assert [requests[-1]["prompt"].count(plan(step)) for step in range(3)] == [1, 1, 1]
    assert_each_holds_the_last_and_its_output(requests)
    assert counters(server)["reasoning_restored"] - before == (0 if returns_reasoning else 1 + 2 + 3)


@ROUTES
def test_a_preamble_and_a_long_call_keep_their_places(server, talk, route, stream):
    long = json.dumps({"city": PAGE[:600]}, indent=1)
    first = f"{THINK}One.{NEXT}{SAY}Looking.{NEXT}{THINK}Two.{NEXT}{header()}{long}<|call|>"
    talk(route, stream=stream).say(marker := server.script(turns=[{"first": first}]))
    assert first in server.engine_requests(marker)[1]["prompt"]


@ROUTES
def test_parallel_calls_have_their_reasoning_once(server, talk, route, stream):
    rome, oslo = f"{header()}{ROME}", f"{header()}{ROME.replace('Rome', 'Oslo')}"
    marker = server.script(turns=[{"first": f"{THINK}Both.{NEXT}{rome}{NEXT}{oslo}<|call|>"}])
    assert len(talk(route, stream=stream).say(marker)[0].calls) == 2
    prompt = server.engine_requests(marker)[1]["prompt"]
    assert f"{THINK}Both.{NEXT}{rome}<|call|>" in prompt and prompt.count("Both.") == 1


def test_each_choice_has_its_own(server, talk, stream):
    marker = server.script(turns=[WANTS_ROME | {"first": f"{THINK}The other way.{NEXT}{header()}{ROME}<|call|>"}])
    body = talk().body() | {"messages": [{"role": "user", "content": marker}], "n": 2, "stream": stream}
    response = server.http.post(Chat.path, json=body)
    chunks = [json.loads(line.removeprefix("data: ")) for line in response.text.splitlines() if "{" in line]
    for index in range(2):
        parts = [c.get("delta") or c.get("message") or {} for x in chunks for c in x["choices"] if c["index"] == index]
        said = {"role": "assistant", "tool_calls": [call for part in parts for call in part.get("tool_calls", ())]}
        (client := talk()).history += [*body["messages"], said, {"role": "tool", "content": "Sunny."}]
        client.step()
        reasoning = "".join(part.get("reasoning") or "" for part in parts)
        assert f"{marker}{NEXT}{THINK}{reasoning}{NEXT}{header()}" in server.engine_requests(marker)[-1]["prompt"]


@pytest.mark.parametrize(("key", "is_restored"), [(KEYS[0], True), (KEYS[1], False)])
def test_reasoning_belongs_to_its_key_and_is_counted_in_the_prompt(server, talk, key, is_restored):
    (first := talk(Messages)).history.append({"role": "user", "content": (marker := loop_script(server, 1))})
    first.step()
    (second := talk(Messages, key=key)).history = first.history
    count = json.loads(second.client.post("/v1/messages/count_tokens", second.body()).text)["input_tokens"]
    second.step()
    request = server.engine_requests(marker)[-1]
    assert (plan(0) in request["prompt"], len(request["prompt_tokens"])) == (is_restored, count)


def test_the_oldest_reasoning_gives_way_in_a_full_context(server, talk):
    marker, client = loop_script(server, 3, words=300), talk()
    client.say(marker + "1 " * 8300)
    assert [plan(step) in server.engine_requests(marker)[-1]["prompt"] for step in range(3)] == [False, True, True]


@ROUTES
@pytest.mark.parametrize("returns_reasoning", [False, True])
def test_a_follow_up_waits_only_for_its_own_tokens(server, talk, route, returns_reasoning):
    client, marker = talk(route, stream=returns_reasoning, returns_reasoning=returns_reasoning), loop_script(server, 3)
    client.say(marker, result=lambda call: PAGE)
    slices = wait_until_read_ahead(server, marker)
    client.say(thanks := server.script(answer="Welcome."))
    (follow_up,) = server.engine_requests(thanks)
    assert tokens_waited_for(follow_up) < 15 and len(follow_up["prompt_tokens"]) > 4200
    assert all(tokens_waited_for(one) <= 2049 and one["finish"] != "CANCELLED" for one in slices)


def test_it_keeps_the_salt_but_not_the_grammar_and_is_no_turn(server, talk):
    marker = server.script(answer=json.dumps({"city": PAGE[:400]}))
    time.sleep(LONGER_THAN_THE_PAUSE)  # for what earlier tests have left
    before = counters(server)
    (reply,) = talk(cache_salt="mine", response_format=json_schema(), tools=[]).say(marker)
    (ahead,), (request,) = wait_until_read_ahead(server, marker), server.engine_requests(marker)
    assert (ahead["salt"], ahead["grammar"], ahead["max_tokens"]) == (request["salt"], None, 1)
    after = hosts.eventually(
        lambda: (now := counters(server)) and now["read_ahead_tokens"] > before["read_ahead_tokens"] and now
    )
    added = {name: after[name] - before[name] for name in ("engine_requests", "prompt_tokens", "read_ahead_tokens")}
    assert list(added.values()) == [1, reply.prompt_tokens, tokens_waited_for(ahead)]
    assert sum(after["turns"].values()) == sum(before["turns"].values()) + 1


def test_nothing_is_read_ahead_while_upstreams_own_route_is_busy(server, talk):
    slow, marker = server.script(answer=PAGE, accepted=[0], step_seconds=0.1), server.script(answer=PAGE[:400])
    with ThreadPoolExecutor() as pool:
        busy = pool.submit(server.http.post, "/v1/completions", json={"model": "m", "prompt": slow, "max_tokens": 30})
        hosts.eventually(lambda: hosts.status(server)["requests_running"])
        talk().say(marker)
        assert busy.result().status_code == 200
    (ahead,), (other,) = wait_until_read_ahead(server, marker), server.engine_requests(slow)
    assert ahead["received_at"] > other["received_at"] + 0.1 * (other["steps"] - 1) and other["steps"] > 20


@pytest.mark.parametrize(
    ("flags", "yaml"),
    [
        (["--harmony-skip", "remember-reasoning,read-ahead"], LIKE_A_RECIPE),
        ([], ""),
        ([], LIKE_A_RECIPE + "cache_transceiver_config: {backend: DEFAULT}\n"),
    ],
    ids=["skipped", "no block reuse", "disaggregated"],
)
def test_where_it_is_off(flags, yaml):
    with hosts.serve("B", *flags, yaml=yaml) as server:
        Chat(server).say(marker := loop_script(server, 2), result=lambda call: PAGE)
        time.sleep(LONGER_THAN_THE_PAUSE)
        assert not server.read_ahead_requests(marker) and not hosts.status(server)["reads_ahead"]
        assert (plan(0) in server.engine_requests(marker)[-1]["prompt"]) == (not flags)
