import json

import pytest

from cpu_rig import model, score
from support import hosts
from support.harmony import (
    CASES,
    CITY,
    FINAL,
    NAMELESS_CALL,
    NEXT,
    RECOVERABLE_CALL,
    ROME,
    SAY,
    SOUND_CALL,
    THINK,
    THOUGHT,
    WANTS_ROME,
    header,
)
from support.responses import FLAT_TOOLS, checked_events, outline, post, respond

ROME_TURN = [("reasoning", "Need the weather."), ("get_weather", ROME)]


def test_every_case_is_as_right_as_on_chat(server, stream):
    for case in filter(score.reaches_server, CASES):
        fields = {"tools": [{"type": "function", **tool} for tool in case["tools"]], "tool_choice": case["tool_choice"]}
        fields["max_output_tokens"] = len(model.encode(case["output"])) if case["engine_finish"] == "length" else 2000
        if given := case.get("response_format"):
            fields["text"] = {"format": {"type": given["type"], **given.get("json_schema", {})}}
        marker = server.script(first=case["output"], stubborn=True)
        reply = score.Reply(error="failed")
        if case["expect"]["outcome"] == "unrecoverable" and case["kind"] != "invalid-arguments" and not stream:
            assert post(server, marker, **fields).status_code == 500
        elif (response := respond(server, marker, stream=stream, **fields))["status"] != "failed":
            items = outline(response)
            reply = score.Reply(calls=[[name, text] for name, text in items if name not in ("reasoning", "message")])
            reply.reasoning, reply.content = (
                "".join(t for n, t in items if n == kind) for kind in ("reasoning", "message")
            )
            reply.finish = "length" if response["status"] == "incomplete" else "tool_calls" if reply.calls else "stop"
        assert score.judge(case, reply) == "right", case["id"]


def test_the_openai_stream_helper(server, client):
    with client.responses.stream(model="m", input=server.script(first=RECOVERABLE_CALL), tools=FLAT_TOOLS) as events:
        response = events.get_final_response()
    assert outline(response.model_dump(exclude_none=True)) == ROME_TURN
    assert response.usage.output_tokens == len(model.encode(RECOVERABLE_CALL))


@pytest.mark.parametrize(
    ("first", "fields"),
    [
        (NAMELESS_CALL, {}),
        (f"{THOUGHT}{FINAL}No.", {"tool_choice": "required"}),
        (SOUND_CALL.replace("get_weather", "get_tides"), {"tool_choice": {"type": "function", "name": "get_weather"}}),
        (
            SOUND_CALL.replace("get_weather", "get_tides"),
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "mode": "auto",
                    "tools": [{"type": "function", "name": "get_weather"}],
                }
            },
        ),
        (f"{THINK}Need the weather. And much more.", {"thinking_token_budget": 4}),
    ],
)
def test_resume_and_steering(server, stream, first, fields):
    marker = server.script(first=first, **WANTS_ROME)
    assert outline(respond(server, marker, tools=FLAT_TOOLS, stream=stream, **fields)) == ROME_TURN


def test_text_format(server, stream):
    marker = server.script(first=f"{FINAL}```json", answer=ROME)
    text = {"format": {"type": "json_schema", "name": "place", "schema": CITY, "strict": True}}
    response = respond(server, marker, text=text, instructions="Be brief.", stream=stream)
    assert (outline(response), response["instructions"]) == ([("message", ROME)], "Be brief.")
    assert "Be brief.\n\n# Response Formats\n\n## place" in server.engine_requests(marker)[-1]["prompt"]


def test_a_cut_turn_is_incomplete_and_a_failed_one_says_why(server, stream):
    cut = respond(server, server.script(first=SOUND_CALL), tools=FLAT_TOOLS, max_output_tokens=5, stream=stream)
    assert (cut["status"], cut["incomplete_details"]["reason"]) == ("incomplete", "max_output_tokens")
    assert (outline(cut), cut["output"][0]["status"]) == ([("reasoning", "Need the")], "incomplete")
    marker = server.script(first=NAMELESS_CALL, stubborn=True)
    if stream:
        assert respond(server, marker, tools=FLAT_TOOLS, stream=True)["error"]["fault"] == "missing_recipient"
    else:
        assert post(server, marker, tools=FLAT_TOOLS).json()["error"]["code"] == "missing_recipient"


def test_what_is_stored_is_the_repaired_turn(server, stream):
    marker = server.script(first=NAMELESS_CALL.replace(NEXT, f"{NEXT}{SAY}Wait.{NEXT}"), **WANTS_ROME)
    first = respond(server, marker, tools=FLAT_TOOLS, stream=stream)

    def follow_up(output, **fields):
        item = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": output}
        return post(server, [item], tools=FLAT_TOOLS, previous_response_id=first["id"], **fields)

    assert server.http.get(f"/v1/responses/{first['id']}").json() == first
    for store in (True, False, True):
        second = server.script(answer="Sunny.")
        assert follow_up(second, store=store).json()["status"] == "completed"
        turn = server.engine_requests(second)[0]["prompt"].partition(marker)[2]
        assert f"{THOUGHT}{SAY}Wait.{NEXT}{header()}" in turn
        assert (
            f"{ROME}<|call|><|start|>functions.get_weather to=assistant<|channel|>commentary<|message|>{second}" in turn
        )
        assert "!!!" not in turn and turn.count("rig:") == 1
    unstored = respond(server, "Hi", store=False, stream=stream)
    assert server.http.get(f"/v1/responses/{unstored['id']}").status_code == 404
    assert post(server, "Hi", previous_response_id="resp_none").status_code == 404


@pytest.mark.parametrize("address", ['browser.search <|constrain|>json<|message|>{"query":"a"}', "python<|message|>1"])
def test_no_hosted_tool_seems_to_run(server, stream, address):
    hosted = [{"type": "web_search_preview"}, {"type": "code_interpreter", "container": "auto"}]
    marker = server.script(first=f"<|channel|>analysis to={address}<|call|>", answer="One.")
    reply = post(server, marker, tools=hosted + FLAT_TOOLS, stream=stream)
    assert "web_search_call" not in reply.text and len(server.engine_requests(marker)) > 1
    assert (
        outline(respond(server, server.script(first=SOUND_CALL), tools=hosted + FLAT_TOOLS, stream=stream)) == ROME_TURN
    )
    assert post(server, marker, tools=hosted, stream=stream).json()["error"]["code"] == "unsupported_parameter"


def test_a_tool_that_a_search_found_can_be_called_for_the_rest_of_the_chain(server, stream):
    search = [{"type": "tool_search", "execution": "client", "parameters": CITY}]
    marker = server.script(turns=[{"first": f"{header('tool_search')}{ROME}<|call|>"}, *[{"first": SOUND_CALL}] * 2])
    response = respond(server, marker, tools=search, stream=stream)
    (call,) = response["output"]
    assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"city": "Rome"})
    result = {"type": "tool_search_output", "execution": "client", "tools": FLAT_TOOLS}
    for _ in range(2):
        items = [result | {"call_id": response["output"][-1]["call_id"]}]
        response = respond(server, items, tools=search, previous_response_id=response["id"], stream=stream)
        assert outline(response) == ROME_TURN
        result = {"type": "function_call_output", "output": "Sun"}
    first, second, third = (entry["prompt"] for entry in server.engine_requests(marker))
    assert second.startswith(first) and third.startswith(second) and second.count("type get_weather") == 1


@pytest.mark.parametrize(
    ("output", "phases"),
    [
        (f"{THOUGHT}{SAY}Wait.{NEXT}{header()}{ROME}<|call|>", ["commentary"]),
        (f"{THOUGHT}{SAY}Wait.{NEXT}{FINAL}Sunny.<|return|>", ["commentary", "final_answer"]),
        (f"{THOUGHT}{SAY}Sunny.<|return|>", ["final_answer"]),
    ],
)
def test_each_message_has_its_phase(server, stream, output, phases):
    items = respond(server, server.script(first=output), tools=FLAT_TOOLS, stream=stream)["output"]
    assert [item["phase"] for item in items if item["type"] == "message"] == phases


def test_hidden_reasoning_still_travels_packed(server, stream):
    fields = {"include": ["reasoning.encrypted_content"], "store": False, "tools": FLAT_TOOLS, "stream": stream}
    reply = post(server, server.script(first=SOUND_CALL), reasoning={"exclude": True, "summary": "auto"}, **fields)
    assert "Need the" not in reply.text
    reasoning, _ = (checked_events(reply.text)[-1]["response"] if stream else reply.json())["output"]
    respond(server, [{"role": "user", "content": (marker := server.script())}, reasoning])
    assert THOUGHT in server.engine_requests(marker)[0]["prompt"]


@pytest.mark.parametrize("body", ["*** Begin Patch\n{", json.dumps({"input": "*** Begin Patch\n{"})])
def test_the_tool_types_that_codex_sends(server, stream, body):
    member = {**FLAT_TOOLS[0], "strict": False}
    tools = [
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: x"},
        },
        {"type": "namespace", "name": "sky", "description": "Weather.", "tools": [member]},
        {"type": "web_search"},
    ]
    extras = {"prompt_cache_key": "k", "client_metadata": {}, "include": [], "reasoning": {"effort": "minimal"}}
    both = f"{header('apply_patch')}{body}{NEXT}{header('sky__get_weather')}{ROME}<|call|>"
    marker = server.script(first=both, stubborn=True)  # a free-form body that <|end|> ends is asked for again
    patch, call = respond(server, marker, tools=tools, stream=stream, **extras)["output"]
    assert (patch["type"], patch["input"]) == ("custom_tool_call", "*** Begin Patch\n{")
    assert (call["namespace"], call["name"], call["arguments"]) == ("sky", "get_weather", ROME)
    prompt = server.engine_requests(marker)[0]["prompt"]
    assert all(part in prompt for part in ("type apply_patch", "start: x", "type sky__get_weather", "Reasoning: low"))
    assert server.log().count("Tools of type 'web_search'") == 1


def test_disconnect_aborts_the_engine_request(server):
    marker = server.script(first=THINK + " ".join(map(str, range(3000))), step_seconds=0.05)
    with server.http.stream("POST", "/v1/responses", json={"model": "m", "input": marker, "stream": True}) as response:
        next(response.iter_lines())
    assert [entry["finish"] for entry in hosts.eventually(lambda: server.engine_requests(marker))] == ["CANCELLED"]
