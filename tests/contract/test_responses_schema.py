"""Reasoning for clients that keep the conversation themselves, and what the Open Responses schema requires."""

import json

import pytest

from support import hosts
from support.harmony import CITY, FINAL, NAMELESS_CALL, NEXT, SAY, SOUND_CALL, THINK, THOUGHT, WANTS_ROME, header
from support.responses import FLAT_TOOLS, checked_events, outline, post, respond

STATELESS = {"tools": FLAT_TOOLS, "store": False, "include": ["reasoning.encrypted_content"]}
LONG = {"city": "".join(f"Street {n}, " for n in range(60))}
LONG_JSON = json.dumps(LONG, separators=(",", ":"))
LONG_CALL = f"{THOUGHT}{header()}{LONG_JSON}<|call|>"
REQUIRED = {
    "response": """id object created_at completed_at status incomplete_details model previous_response_id instructions
        output error tools tool_choice truncation parallel_tool_calls text top_p presence_penalty frequency_penalty
        top_logprobs temperature reasoning usage max_output_tokens max_tool_calls store background service_tier metadata
        safety_identifier prompt_cache_key""",
    "function": "name description parameters strict",
    "json_schema": "name description schema strict",
    "message": "id status role content",
    "function_call": "id call_id name arguments status",
    "reasoning": "id summary",
    "output_text": "text annotations logprobs",
}
NEVER_NULL = """tools tool_choice truncation parallel_tool_calls text top_p presence_penalty frequency_penalty
    top_logprobs temperature store background service_tier output"""


@pytest.fixture(scope="module", params=hosts.MAIN_HOSTS)
def server(request):
    with hosts.serve(request.param) as running:
        yield running


def test_a_summary_is_the_reasoning_and_is_streamed_once(server, stream):
    def reply(**reasoning):
        return post(server, server.script(first=SOUND_CALL), tools=FLAT_TOOLS, reasoning=reasoning, stream=stream)

    for reasoning, summary in (({"summary": "auto"}, ["Need the weather."]), ({"summary": "none"}, []), ({}, [])):
        if stream:
            events = checked_events(reply(**reasoning).text)
            deltas = {event["type"] for event in events if "delta" in event and event["output_index"] == 0}
            assert deltas == {f"response.reasoning{'_summary' * bool(summary)}_text.delta"}
        item = (events[-1]["response"] if stream else reply(**reasoning).json())["output"][0]
        assert [part["text"] for part in item["summary"]] == summary and "encrypted_content" not in item


def test_encrypted_content_alone_restores_the_reasoning_after_a_restart(server):
    thought = f"{THINK}Più <\\|end\\|> ☃?>\n\n twice {NEXT}"
    first = SOUND_CALL.replace(THOUGHT, thought)
    outputs = [respond(server, server.script(first=first), stream=way, **STATELESS)["output"] for way in (False, True)]
    with hosts.serve("B") as restarted:
        for reasoning, call in outputs:
            marker = restarted.script()
            bare = {"type": "reasoning", "summary": [], "encrypted_content": reasoning["encrypted_content"]}
            result = {"type": "function_call_output", "call_id": call["call_id"], "output": marker}
            respond(restarted, [{"role": "user", "content": "Rome?"}, bare, call, result], **STATELESS)
            assert first.replace("\\|", "|") in restarted.engine_requests(marker)[0]["prompt"]


def test_encrypted_content_that_is_not_ours(server):
    def sent_back(value):
        item = {"type": "reasoning", "encrypted_content": value, "summary": [{"type": "summary_text", "text": "Plan."}]}
        return post(server, [{"role": "user", "content": marker}, item])

    marker = server.script()
    assert sent_back("gAAAAABfromAnotherServer").status_code == 200
    assert f"{THINK}Plan.<|end|>" in server.engine_requests(marker)[0]["prompt"]
    for changed in ("plain.v1.A", "plain.v1._w==", "plain.v1.é"):
        assert sent_back(changed).json()["error"]["param"] == "input[1].encrypted_content"


def test_a_long_call_streams_and_is_resumed_unseen(server):
    marker = server.script(first=LONG_CALL.replace("Street 40", "\n"), call={"name": "get_weather", "arguments": LONG})
    events = checked_events(post(server, marker, tools=FLAT_TOOLS, stream=True).text)
    assert sum(event["type"] == "response.function_call_arguments.delta" for event in events) > 10
    assert outline(events[-1]["response"])[1] == ("get_weather", LONG_JSON)


@pytest.mark.parametrize(
    ("script", "fields", "status"),
    [({}, {"max_output_tokens": 150}, "incomplete"), ({"error_at_step": 30}, {}, "failed")],
)
def test_a_long_call_that_does_not_end_is_incomplete(server, script, fields, status):
    response = respond(server, server.script(first=LONG_CALL, **script), tools=FLAT_TOOLS, stream=True, **fields)
    call = response["output"][1]
    assert (response["status"], call["status"], "}" in call["arguments"]) == (status, "incomplete", False)


def test_an_unknown_previous_response_has_openais_code(server, stream):
    reply = post(server, "Hi", previous_response_id="resp_none", stream=stream)
    assert (reply.status_code, reply.json()["error"]["code"]) == (404, "previous_response_not_found")


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(child)


@pytest.mark.parametrize(
    ("script", "fields"),
    [
        ({"first": SOUND_CALL.replace(NEXT, f"{NEXT}{SAY}Wait.{NEXT}")}, {}),
        ({"first": LONG_CALL}, STATELESS | {"reasoning": {"summary": "detailed", "effort": "high"}}),
        ({"first": LONG_CALL}, {"max_output_tokens": 150}),
        ({"first": LONG_CALL, "error_at_step": 30}, {}),
        ({"first": NAMELESS_CALL, "stubborn": True}, {}),
        (WANTS_ROME, {"tools": [{"type": "function", "name": "get_weather"}], "tool_choice": "required"}),
        (WANTS_ROME, {"tool_choice": {"type": "function", "name": "get_weather"}}),
        (WANTS_ROME, {"tool_choice": {"type": "function", "function": {"name": "get_weather"}}}),
        (WANTS_ROME, {"tool_choice": {"type": "required"}}),
        (WANTS_ROME, {"tool_choice": {"type": "allowed_tools", "tools": FLAT_TOOLS[:1]}}),
        ({"answer": '{"city":"Rome"}'}, {"text": {"format": {"type": "json_schema", "schema": CITY}}}),
        ({"answer": '{"city":"Rome"}'}, {"text": {"format": {"type": "json_schema", "json_schema": CITY}}}),
        ({"answer": "{}"}, {"text": {"format": {"type": "json_object"}, "verbosity": "low"}}),
        ({"first": f"{FINAL}Hi.<|return|>"}, dict.fromkeys(NEVER_NULL.split()) | {"instructions": "Be brief."}),
    ],
)
def test_every_object_has_its_required_fields(server, stream, script, fields):
    reply = post(server, server.script(**script), **{"tools": FLAT_TOOLS, "stream": stream} | fields)
    if reply.status_code == 500 and not stream:
        assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
        return
    events = checked_events(reply.text) if stream else [{"response": reply.json()}]
    for response in (event["response"] for event in events if "response" in event):
        assert None not in [response[name] for name in NEVER_NULL.split()]
        assert (response["completed_at"] is not None) == (response["status"] == "completed")
        assert response["reasoning"].keys() == {"effort", "summary"} and "format" in response["text"]
        choice = response.pop("tool_choice")
        assert choice in ("auto", "required") or choice.keys() in ({"type", "name"}, {"type", "tools", "mode"})
        response["tool_choice"] = None
    for found in objects_in(events):
        assert set(REQUIRED.get(found.get("object") or found.get("type"), "").split()) <= found.keys(), found
