"""Requests as clients send them: what is taken, what is refused and how, and what reaches the engine."""

import json
from pathlib import Path

import httpx
import msgspec
import pytest

from cpu_rig import score
from support import harmony, hosts
from support.harmony import NAMELESS_CALL, ROME, SOUND_CALL, THINK, TOOLS, WANTS_ROME, header
from support.responses import FLAT_TOOLS, outline, post, respond

CASES = [json.loads(line) for line in (Path(hosts.TESTS, "cases", "requests.jsonl")).read_text().splitlines()]
CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"


def send(server, route, marker="Hi", **fields):
    """With Python's own JSON, which lets NaN and half an emoji through."""
    said = {"messages": [{"role": "user", "content": marker}]} if route == CHAT else {"input": marker}
    return server.http.post(route, content=json.dumps({"model": "m", **said, **fields}))


def holds(server, case):
    marker = server.script(reasoning="Pondering.", answer="Done.")
    body = json.dumps(case["body"] | {"model": "m"}).replace("MARKER", marker)
    response = server.http.post(case["route"], content=body)
    assert response.status_code == 200, (case["id"], response.text)
    prompt, expect = server.engine_requests(marker)[0]["prompt"], case["expect"]
    assert all(text in prompt for text in expect.get("prompt_has", ())), case["id"]
    assert not any(text in prompt for text in expect.get("prompt_lacks", ())), case["id"]
    assert not any(text in response.text for text in expect.get("reply_lacks", ())), case["id"]
    return prompt.endswith(expect.get("prompt_ends", "<|start|>assistant"))


def test_every_request_of_the_public_reports_holds(server):
    assert all(holds(server, case) for case in CASES)


@pytest.mark.parametrize("host", [hosts.RENAMED])
def test_upstreams_handlers_are_not_needed(host):
    with hosts.serve(host) as server:
        assert all(holds(server, case) for case in CASES)
        assert {verdict for count in score.score(server, harmony.CASES).values() for verdict in count} == {"right"}
        assert hosts.status(server)["self_test"]["result"] == "clean"


def test_an_answer_goes_on_from_the_clients_words(server, stream):
    marker = server.script(then=[f" sunny{'!' * 99}", " today.<|return|>"], first="")
    messages = [{"role": "user", "content": marker}, {"role": "assistant", "content": "It is"}]
    reply = server.chat("", messages=messages, continue_final_message=True, stream=stream)
    first = min(hosts.eventually(lambda: server.engine_requests(marker)), key=lambda entry: entry["received_at"])
    assert reply.content.endswith(" today.") and "It is" not in reply.content
    assert reply.usage["prompt_tokens"] == len(first["prompt_tokens"])


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_other_servers_values_take_their_nearest_meaning(server, route):
    marker = server.script()
    fields = {"max_tokens": -1, "top_k": -1, "seed": -1, "thinking_token_budget": -1, "stop": None, "top_p": "0.5"}
    assert send(server, route, marker, model="\ud83d", cache_salt="mine", **fields).status_code == 200
    (entry,) = server.engine_requests(marker)
    top_p = 1 if server.host in ("A", "real") else 0.5  # those releases ignore it under Eagle3, so it is not sent
    assert (entry["top_k"], entry["seed"], entry["top_p"]) == (0, None, top_p)
    assert entry["max_tokens"] == 131072 - len(entry["prompt_tokens"])
    assert entry["salt"] is not None


def test_an_unknown_field_is_ignored_and_logged_once_by_name(server):
    for route in (CHAT, RESPONSES):
        assert send(server, route, **{"no_such\nfield": "private"}).status_code == 200
    assert server.log().count("'no_such\\nfield'") == 1 and "private" not in server.log()


def test_the_older_function_call(server, stream):
    marker = server.script(first=SOUND_CALL)
    fields = {"functions": [TOOLS[0]["function"]], "function_call": {"name": "get_weather"}, "stream": stream}
    reply = send(server, CHAT, marker, **fields).text
    assert f'"function_call":{json.dumps({"name": "get_weather", "arguments": ROME}, separators=(",", ":"))}' in reply
    assert '"finish_reason":"function_call"' in reply


def test_a_free_form_tool_on_chat(server):
    tools = [{"type": "custom", "custom": {"name": "shell"}}]
    reply = send(server, CHAT, server.script(first=f"{header('shell')}ls -l<|call|>"), tools=tools).json()
    assert reply["choices"][0]["message"]["tool_calls"][0]["custom"] == {"name": "shell", "input": "ls -l"}


def test_a_streamed_free_form_call_survives_the_sdks_helper_and_can_be_sent_back(server, client):
    marker = server.script(turns=[{"first": f"{header('shell')}ls -l<|call|>"}])
    request = {"model": "m", "messages": [{"role": "user", "content": marker}]}
    request["extra_body"] = {"tools": [{"type": "custom", "custom": {"name": "shell"}}]}
    with client.chat.completions.stream(**request) as events:
        message = events.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert (call.function.arguments, call.custom) == ('{"input":"ls -l"}', {"name": "shell", "input": "ls -l"})
    request["messages"] += [message, {"role": "tool", "tool_call_id": call.id, "content": "a.txt"}]
    client.chat.completions.create(**request)
    assert '{"input":"ls -l"}<|call|><|start|>functions.shell ' in server.engine_requests(marker)[-1]["prompt"]


def test_an_unknown_role_or_type_is_logged_once_without_its_text(server):
    for _ in range(2):
        respond(server, [{"role": "critic", "content": "Secret."}, {"type": "memo", "text": "Secret."}])
    assert (server.log().count("'critic'"), server.log().count("'memo'"), "Secret." in server.log()) == (1, 1, False)


BAD_VALUES = [
    *({"temperature": value} for value in (float("nan"), float("inf"), -1, "hot", [])),
    *({"top_p": 2}, {"top_k": -2}, {"top_k": 2**40}, {"min_p": 5}, {"seed": 2**70}, {"repetition_penalty": 0}),
    *({"max_tokens": 0}, {"max_tokens": 1.5}, {"stop": [1]}, {"stream": {}}, {"model": 5}, {"tools": {}}),
    *({"reasoning_effort": "extreme"}, {"reasoning": "high"}, {"best_of": 20000}, {"min_tokens": "x"}),
    *({"stop_token_ids": [-5]}, {"stop_token_ids": [2**40]}, {"logit_bias": {"5": float("nan")}}, {"cache_salt": 5}),
    *({"continue_final_message": True}, {"logit_bias": {"999999": 1}}, {"logit_bias": {"x": 1}}, {"min_tokens": -4}),
]


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_a_bad_value_is_a_plain_sentence_that_names_the_field(server, route):
    of_route = [{"n": -1}, {"n": 129}, {"messages": []}, {"messages": "Hi"}] if route == CHAT else [{"input": 5}]
    for fields in BAD_VALUES + of_route:
        response = send(server, route, **fields)
        assert response.status_code == 400, fields
        error, (name,) = response.json()["error"], fields
        assert error["param"].startswith(name) and f"`{name}" in error["message"], fields
        assert len(error["message"]) < 120 and error["message"].endswith(".") and "\n" not in error["message"]


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
@pytest.mark.parametrize("text", ["word " * 9000, "-" * 2_000_000, "word " * 2_000_000], ids=["over", "run", "far"])
def test_a_prompt_that_does_not_fit_never_reaches_the_engine(server, route, text, stream):
    marker = server.script()
    response = send(server, route, marker + text, stream=stream)
    error = response.json()["error"]
    assert (response.status_code, error["code"], server.engine_requests(marker)) == (400, "context_length_exceeded", [])
    assert error["message"].startswith("This model's maximum context length is 8192 tokens. However, your messages")


@pytest.mark.parametrize("host", ["D", hosts.REAL])
@pytest.mark.slow
def test_the_limits_with_chunked_prefill(host):
    yaml = "enable_chunked_prefill: true\nmax_seq_len: 3000\n"
    with hosts.serve(host, yaml=yaml) as server:
        length = server.chat(marker := server.script(), max_tokens=10**30).usage["prompt_tokens"]
        assert server.engine_requests(marker)[0]["max_tokens"] == 3000 - length
        error = json.loads(server.chat(server.script() + "word" + " word" * (3000 - length)).error)["error"]
        assert "is 3000 tokens" in error["message"] and "in 3000 tokens" in error["message"]
    yaml += "kv_cache_config: {max_tokens: 2000}\n"
    with hosts.serve(host, "--harmony-skip", "worker-entry", yaml=yaml) as server:
        for stream in (False, True):  # only the engine's worker knows that its cache is smaller still
            reply = server.chat("word " * 2500, stream=stream)
            assert (reply.status, json.loads(reply.error)["error"]["code"]) == (400, "context_length_exceeded")


def test_what_the_engine_refuses_is_the_requests_fault_and_what_it_fails_is_not(server, stream):
    refusal = (
        "min_length is not supported with one-model speculative decoding. Drop it or disable speculative decoding."
    )
    response = send(server, CHAT, server.script(refuse=refusal), stream=stream)
    assert (response.status_code, response.headers["x-should-retry"]) == (400, "false")
    assert response.json()["error"]["param"] == "min_tokens"
    response = send(server, CHAT, server.script(error_at_step=1), stream=stream)
    assert response.status_code == 500 and "x-should-retry" not in response.headers


def test_logprobs_never_reach_the_engine(server):
    marker = server.script(first=THINK + " ".join(map(str, range(150))), step_seconds=0.004, accepted=[0], answer="Hi.")
    body = {"model": "m", "messages": [{"role": "user", "content": marker}], "stream": True}
    with server.http.stream("POST", CHAT, json=body) as bystander:
        lines = bystander.iter_lines()
        next(lines)
        refused = [send(server, CHAT, logprobs=True), send(server, RESPONSES, top_logprobs=2)]
        refused += [server.http.post("/v1/completions", json={"model": "m", "prompt": "Hi", "logprobs": 0})]
        assert [(r.status_code, r.json()["error"]["code"]) for r in refused] == [(400, "unsupported_parameter")] * 3
        assert '"error"' not in "".join(lines)


@pytest.mark.parametrize("host", ["B"])
@pytest.mark.slow
def test_a_server_with_no_store_and_no_speculation(host):
    env = {"TRTLLM_RESPONSES_API_DISABLE_STORE": "1"}
    with hosts.serve(host, env=env, speculation=False) as server:
        assert post(server, "Hi", previous_response_id="resp_1").status_code == 400
        assert respond(server, "Hi")["store"] is False
        assert send(server, CHAT, logprobs=True).json()["error"]["code"] == "unsupported_parameter"
        assert "speculation" not in server.chat(server.script(first=NAMELESS_CALL, stubborn=True), tools=TOOLS).error


def holds_reasoning(server):
    marker = server.script()
    respond(server, [{"role": "user", "content": marker}, {"type": "reasoning", "content": "Hm."}])
    return "Hm." in server.engine_requests(marker)[0]["prompt"]


def test_each_request_of_a_chain_has_its_own_tools_instructions_and_effort(server):
    first = respond(server, server.script(first=SOUND_CALL), tools=FLAT_TOOLS[:1], instructions="Old rules.")
    marker = server.script(first=SOUND_CALL.replace("get_weather", "get_tides"))
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": marker}
    own = {"tools": FLAT_TOOLS[1:], "instructions": "New rules.", "reasoning": {"effort": "high"}}
    assert outline(respond(server, [result], previous_response_id=first["id"], **own))[-1] == ("get_tides", ROME)
    prompt = server.engine_requests(marker)[0]["prompt"]
    assert all(text in prompt for text in ("New rules.", "type get_tides", "Reasoning: high", "Need the weather."))
    assert "Old rules." not in prompt and "type get_weather" not in prompt


def test_items_can_be_referred_to_until_their_response_is_deleted(server, stream):
    first = respond(server, server.script(first=SOUND_CALL), tools=FLAT_TOOLS, stream=stream)
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    marker = server.script(answer="Sunny.")
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": marker}
    respond(server, [*references, result])
    assert f"{SOUND_CALL}<|start|>functions.get_weather " in server.engine_requests(marker)[0]["prompt"]
    assert server.http.delete(f"{RESPONSES}/{first['id']}").json()["deleted"]
    gone = [server.http.request(method, f"{RESPONSES}/{first['id']}") for method in ("GET", "DELETE")]
    gone += [post(server, references), post(server, "Hi", previous_response_id=first["id"])]
    assert [response.status_code for response in gone] == [404] * 4
    assert gone[-1].json()["error"]["code"] == "previous_response_not_found"
    assert post(server, [references[0], result]).status_code == 200


@pytest.mark.parametrize("host", ["C", "D"])
@pytest.mark.slow
def test_what_later_releases_add_is_kept(host):
    yaml = "internal_request_auth_key: key\ncache_transceiver_config: {backend: DEFAULT}\n"
    with hosts.serve(host, yaml=yaml) as server:
        marker = server.script(first=NAMELESS_CALL, **WANTS_ROME)
        body = {"model": "m", "messages": [{"role": "user", "content": marker}], "tools": TOOLS}
        routing = {"priority": 0.9, "kv_hints": {"keep": 1}, "agent_hierarchy": {"id": 1}}
        server.http.post(CHAT, json=body | routing, headers={"traceparent": "00-1-2-01", "x-session-id": "talk"})
        for entry in hosts.eventually(lambda: len(entries := server.engine_requests(marker)) == 2 and entries):
            assert (entry["priority"], entry["kv_hints"], entry["conversation_id"]) == (0.9, None, "talk")
            assert (entry["trace_headers"], entry["agent_hierarchy"]) == ({"traceparent": "00-1-2-01"}, {"id": 1})
        unsigned = {"request_type": "generation_only", "encoded_opaque_state": "AA=="}
        response = send(server, CHAT, disaggregated_params=unsigned)
        assert response.status_code == 400 and "authentication" in response.json()["error"]["message"]
        del body["tools"]  # which the guard would refuse there
        headers = {"content-type": "application/json", "x-trtllm-msgpack": "1"}
        assert server.http.post(CHAT, content=msgspec.msgpack.encode(body), headers=headers).status_code == 200
        assert hosts.status(server)["guard"]["passed_to_upstream"] == 1


@pytest.mark.slow
def test_the_users_own_middleware_runs_first(tmp_path):
    (tmp_path / "door.py").write_text(
        "from fastapi import Response\n"
        "async def lock(request, call_next):\n"
        "    is_let_in = request.method == 'GET' or 'authorization' in request.headers\n"
        "    return await call_next(request) if is_let_in else Response(status_code=401)\n"
    )
    paths = f"{hosts.environment('D')['PYTHONPATH']}:{tmp_path}"
    with hosts.serve("D", "--middleware", "door.lock", env={"PYTHONPATH": paths}) as server:
        assert server.chat("Hi").status == 401 and hosts.status(server)["self_test"]["result"] == "clean"
        server.http.headers = httpx.Headers({"authorization": "Bearer x"})
        assert server.chat(server.script(first=SOUND_CALL), tools=TOOLS, stream=True).calls == [["get_weather", ROME]]
