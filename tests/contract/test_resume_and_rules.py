"""Resume and the request's rules, through a real server. tests/unit covers their logic in depth."""

import json

import httpx
import pytest

from cpu_rig import score
from support import hosts
from support.harmony import (
    CASES,
    CITY,
    FINAL,
    NAMELESS_CALL,
    NEXT,
    ROME,
    SOUND_CALL,
    THINK,
    THOUGHT,
    TOOLS,
    WANTS_ROME,
    json_schema,
    tool,
)
from support.mutations import framing_mutations

ROME_CALL = [["get_weather", ROME]]
UNRECOVERABLE = [case for case in CASES if case["expect"]["outcome"] == "unrecoverable"]


def ended(server, marker, count):
    return hosts.eventually(lambda: len(entries := server.engine_requests(marker)) >= count and entries)


def test_any_one_damaged_framing_token_still_gives_the_call(server, stream):
    for tokens in framing_mutations():
        reply = server.chat(server.script(first=tokens, **WANTS_ROME), tools=TOOLS, stream=stream)
        assert (reply.calls, reply.finish) == (ROME_CALL, "tool_calls"), tokens


def test_every_unrecoverable_case_ends_in_a_good_reply(server, stream):
    for case in UNRECOVERABLE:
        may_call = case["tools"] and case["tool_choice"] != "none"
        call = {"name": case["tools"][0]["name"], "arguments": {"a": 1}} if may_call else None
        intent = (
            {"call": call}
            if call
            else {"answer": '{"rows":[1]}' if "rows" in case["output"] else '{"title":"T","pages":1}'}
        )
        reply = score.play(server, case | {"engine_finish": "stop"}, stream, [5, 2], **intent)
        expected = ([call], "tool_calls") if call else ([], "stop")
        assert (reply.error, score.parsed_calls(reply), reply.finish) == (None, *expected), case["id"]


def test_requests_to_the_engine_are_bounded_and_never_the_same(server, stream):
    server.chat(sound := server.script(first=SOUND_CALL), tools=TOOLS, stream=stream)
    reply = server.chat(stubborn := server.script(first=NAMELESS_CALL, stubborn=True), tools=TOOLS, stream=stream)
    entries = ended(server, stubborn, 3)
    assert "missing_recipient" in reply.error and len(server.engine_requests(sound)) == 1
    assert len({entry["prefix"] for entry in entries}) == len(entries) == 3
    assert all(entry["streaming"] and entry["generated"] < 100 for entry in entries)


def test_a_resumed_reply_looks_like_any_other(server):
    sound = server.chat(server.script(first=SOUND_CALL), tools=TOOLS, stream=True)
    resumed = server.chat(server.script(first=NAMELESS_CALL, **WANTS_ROME), tools=TOOLS, stream=True)
    assert (resumed.reasoning, resumed.calls) == (sound.reasoning, sound.calls)
    assert len({chunk["id"] for chunk in resumed.chunks}) == 1
    assert abs(resumed.usage["prompt_tokens"] - sound.usage["prompt_tokens"]) <= 1  # the markers may differ by a token


@pytest.mark.slow
@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_on_a_defective_kernel_a_fresh_salt_follows_damage_but_never_steering(host):
    with hosts.serve(host, "--harmony-engine", "stock") as server:
        server.chat(damaged := server.script(first=NAMELESS_CALL, **WANTS_ROME), tools=TOOLS)
        server.chat(steered := server.script(first=THOUGHT + FINAL, **WANTS_ROME), tools=TOOLS, tool_choice="required")
        assert {(bool(e["prefix"]), e["salt"] is not None) for e in ended(server, damaged, 2)} == {
            (False, False),
            (True, True),
        }
        assert [entry["salt"] for entry in ended(server, steered, 2)] == [None, None]


def test_a_disconnect_aborts_the_resumed_attempt(server):
    marker = server.script(first="<|return|>", then=[" ".join(map(str, range(3000)))], step_seconds=0.05)
    with pytest.raises(httpx.ReadTimeout):
        server.http.post(
            "/v1/chat/completions", json={"model": "m", "messages": [{"role": "user", "content": marker}]}, timeout=1
        )
    assert ended(server, marker, 2)[1]["finish"] == "CANCELLED"


def test_near_the_prompt_limit(server):
    def chat(script, **fields):
        return server.chat(server.script(**script) + "word " * 8000, tools=TOOLS, **fields)

    thought = " ".join(map(str, range(200)))
    cut = chat({"first": NAMELESS_CALL.replace("Need", thought)})
    assert (cut.error, cut.finish, cut.calls) == (None, "length", [])
    assert hosts.status(server)["counters"]["faults"]["resume_too_long"] >= 1
    assert chat({"first": f"{THINK}{thought}{NEXT}{FINAL}Hi."}, thinking_token_budget=300).reasoning == thought
    assert hosts.status(server)["counters"]["faults"]["budget_not_enforced"] >= 1


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"tool_choice": {"type": "function", "function": {"name": "get_weather"}}, "tools": [tool(strict=True)]},
        *({name: 4} for name in ("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens")),
    ],
)
def test_fields_that_upstream_refuses_are_honoured(server, stream, fields):
    extra = "" if "tool_choice" in fields else " And more."
    marker = server.script(first=f"{THINK}Need the weather.{extra}{NEXT}{FINAL}No.", **WANTS_ROME)
    reply = server.chat(marker, stream=stream, **{"tools": TOOLS} | fields)
    assert (reply.reasoning, reply.content, reply.calls) == ("Need the weather.", "", ROME_CALL)


def test_the_model_gets_the_schema_itself(server):
    marker = server.script(first=f"{THOUGHT}{FINAL}**Best{ROME}", answer=ROME)
    assert server.chat(marker, response_format=json_schema(strict=True), stream=True).content == ROME
    first = min(ended(server, marker, 2), key=lambda entry: entry["prefix"])
    assert f"## place\n\n{json.dumps(CITY, separators=(',', ':'))}" in first["prompt"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"reasoning_budget_tokens": True}, "reasoning_budget_tokens"),
        ({"thinking_token_budget": 1, "thinking_budget_tokens": 2}, "thinking_token_budget"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": TOOLS, "parallel_tool_calls": "no"}, "parallel_tool_calls"),
        ({"tools": [tool(strict="yes")]}, "tools[0].function.strict"),
        ({"tools": [tool(parameters={"type": "text"}, strict=True)]}, "tools"),
        ({"tools": [{"type": "function"}]}, "tools[0].function.name"),
        ({"response_format": json_schema({"required": 3})}, "response_format"),
        ({"response_format": json_schema({"$ref": "file:///no/such/schema.json"})}, "response_format"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
    ],
)
def test_a_bad_value_is_a_400_that_names_the_field(server, fields, param):
    reply = server.chat("Hi", **fields)
    assert (reply.status, json.loads(reply.error)["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b'{"a":' + b"[" * 101 + b"]" * 101 + b"}", "request_too_deep"),
        (b"[" * 10**6, "request_too_deep"),
        (b" " * (33 << 20), "request_too_large"),
        (b"{", "invalid_json"),
        (b"[]", "invalid_json"),
    ],
    ids=["deep", "very-deep", "large", "broken", "array"],
)
def test_limits_on_the_body(server, body, code):
    for path in ("/v1/chat/completions", "/v1/responses"):
        response = server.http.post(path, content=body, headers={"content-type": "application/json"})
        assert (response.status_code, response.json()["error"]["code"]) == (400, code)


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.slow
def test_flags_for_resumes_and_effort(host):
    with hosts.serve(host, "--harmony-resumes", "0", "--harmony-reasoning-effort", "high") as server:
        assert "missing_recipient" in server.chat(server.script(first=NAMELESS_CALL, **WANTS_ROME), tools=TOOLS).error
        for fields, effort in [({}, "high"), ({"reasoning_effort": "medium"}, "medium")]:
            server.chat(marker := server.script(), **fields)
            assert f"Reasoning: {effort}" in server.engine_requests(marker)[0]["prompt"]
