import functools
import json

import anthropic
import pydantic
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
    TOOLS,
    WANTS_ROME,
    header,
    json_schema,
)
from support.messages import ANTHROPIC_TOOLS as OFFERED
from support.messages import ask as ask_plainly
from support.messages import assistant, checked_events, outline, post, user

ROME_TURN = [("thinking", "Need the weather."), ("get_weather", {"city": "Rome"})]
ADAPTIVE = {"type": "adaptive"}
ask = functools.partial(ask_plainly, thinking=ADAPTIVE)
CACHED = {"cache_control": {"type": "ephemeral"}}
LONG = {"city": "".join(f'Street {n}, "è"\n' for n in range(40))}
LONG_CALL = f"{THOUGHT}{header()}{json.dumps(LONG, ensure_ascii=False, separators=(',', ':'))}<|call|>"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture(scope="module", params=hosts.MAIN_HOSTS)
def main_server(request):
    """For what no era changes. It reuses prefixes, and its context is small."""
    reuse = "kv_cache_config:\n  enable_block_reuse: true\n"
    with hosts.serve(request.param, "--max_seq_len", "4000", yaml=reuse, speculation=False) as running:
        yield running


@pytest.fixture
def sdk(main_server):
    with anthropic.Anthropic(base_url=main_server.url, api_key="none", max_retries=0) as client:
        yield client


def text(words, **more):
    return {"type": "text", "text": words, **more}


def use(call_id="t1"):
    return {"type": "tool_use", "id": call_id, "name": "get_weather", "input": {"city": "Rome"}}


def result(content, call_id="t1", **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}


def prompt_of(server, *later, **fields):
    marker = server.script()
    assert "error" not in ask_plainly(server, [user(marker), *later], **fields)
    return server.engine_requests(marker)[0]["prompt"]


def test_every_case_is_as_right_as_on_chat(server, stream):
    finishes = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}
    for case in filter(score.reaches_server, CASES):
        choice = case["tool_choice"]
        fields = {
            "tools": [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in case["tools"]],
            "tool_choice": {"type": "tool", "name": choice["function"]["name"]}
            if isinstance(choice, dict)
            else {"type": "any" if choice == "required" else choice},
            "max_tokens": len(model.encode(case["output"])) if case["engine_finish"] == "length" else 2000,
        }
        if given := case.get("response_format"):
            schema = given.get("json_schema", {}).get("schema", {"type": "object"})
            fields["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        message = ask(server, server.script(first=case["output"], stubborn=True), stream=stream, **fields)
        if "error" in message:
            reply = score.Reply(error=message["error"]["message"])
            assert all(block["type"] != "tool_use" for block in message.get("content", ())), case["id"]
        else:
            blocks = outline(message)
            reply = score.Reply(finish=finishes[message["stop_reason"]])
            reply.calls = [[name, json.dumps(value)] for name, value in blocks if isinstance(value, dict)]
            reply.reasoning, reply.content = ("".join(t for n, t in blocks if n == k) for k in ("thinking", "text"))
        assert score.judge(case, reply) == "right", case["id"]
        assert reply.error or case["expect"]["outcome"] != "unrecoverable", case["id"]


@pytest.mark.parametrize(
    ("first", "fields"),
    [
        (RECOVERABLE_CALL, {}),
        (NAMELESS_CALL, {"thinking": ADAPTIVE}),
        (SOUND_CALL.replace('"Rome"', "Rome"), {}),
        (f"{THOUGHT}{FINAL}No.", {"tool_choice": {"type": "any"}}),
        (SOUND_CALL.replace("get_weather", "get_tides"), {"tool_choice": {"type": "tool", "name": "get_weather"}}),
        (f"{THINK}Need the weather. And much more.", {"thinking": {"type": "enabled", "budget_tokens": 4}}),
        (
            SOUND_CALL.replace("<|call|>", f"{NEXT}{header('get_tides')}{ROME}<|call|>"),
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
        ),
    ],
)
def test_repair_and_steering(server, stream, first, fields):
    message = ask(server, server.script(first=first, **WANTS_ROME), tools=OFFERED, stream=stream, **fields)
    assert (outline(message), message["stop_reason"], message["model"]) == (ROME_TURN, "tool_use", "claude-any")


def test_a_preamble_and_parallel_calls(main_server, stream):
    output = f"{THOUGHT}{SAY}Wait.{NEXT}{header()}{ROME}{NEXT}{header('get_tides')}{ROME}<|call|>"
    message = ask(main_server, main_server.script(first=output), tools=OFFERED, stream=stream)
    assert outline(message) == [ROME_TURN[0], ("text", "Wait."), ROME_TURN[1], ("get_tides", {"city": "Rome"})]
    assert len({block["id"] for block in message["content"][2:]}) == 2


def test_tool_choice_none_and_thinking_disabled(main_server, stream):
    marker = main_server.script(first=SOUND_CALL, answer="Warm.")
    message = ask(main_server, marker, tools=OFFERED, tool_choice={"type": "none"}, stream=stream)
    assert (outline(message), message["stop_reason"]) == ([ROME_TURN[0], ("text", "Warm.")], "end_turn")
    for script, blocks in ((WANTS_ROME, ROME_TURN[1:]), ({"answer": "Warm."}, [("text", "Warm.")])):
        fields = {"tools": OFFERED, "thinking": {"type": "disabled"}, "stream": stream}
        assert outline(ask(main_server, main_server.script(**script), **fields)) == blocks


def test_the_first_block_is_the_text_unless_thinking_was_asked_for(main_server, stream):
    message = ask_plainly(main_server, main_server.script(answer="Warm."), stream=stream)
    assert outline(message) == [("text", "Warm.")] and message["usage"]["output_tokens_details"]["thinking_tokens"]


def test_omitted_thinking_returns_in_its_signature(main_server, stream):
    marker, omitted = main_server.script(first=SOUND_CALL), ADAPTIVE | {"display": "omitted"}
    message = ask(main_server, marker, tools=OFFERED, thinking=omitted, stream=stream)
    assert outline(message) == [("thinking", ""), ROME_TURN[1]]
    assert SOUND_CALL in prompt_of(main_server, assistant([message["content"][0], use()]), user([result("Sun")]))


def test_the_sdks_helpers(main_server, sdk):
    class Place(pydantic.BaseModel):
        city: str

    def request(**script):
        return {"model": "m", "max_tokens": 999, "thinking": ADAPTIVE, "messages": [user(main_server.script(**script))]}

    with sdk.messages.stream(**request(first=LONG_CALL), tools=OFFERED) as events:
        assert outline(events.get_final_message().to_dict()) == [ROME_TURN[0], ("get_weather", LONG)]
    beta = sdk.beta.messages.create(**request(first=RECOVERABLE_CALL), tools=OFFERED, betas=["any-2026-01-01"])
    assert outline(beta.to_dict()) == ROME_TURN
    parsed = sdk.messages.parse(**request(first=f"{FINAL}```json", answer=ROME), output_format=Place)
    assert parsed.parsed_output == Place(city="Rome")
    with pytest.raises(anthropic.APIStatusError, match="missing_recipient"):
        list(sdk.messages.create(**request(first=NAMELESS_CALL, stubborn=True), tools=OFFERED, stream=True))


def test_a_long_call_streams_and_is_resumed_unseen(server):
    marker = server.script(first=LONG_CALL.replace("Street 30", "\n"), call={"name": "get_weather", "arguments": LONG})
    events = checked_events(post(server, marker, tools=OFFERED, stream=True).text)
    pieces = [event["delta"]["partial_json"] for event in events if "partial_json" in event.get("delta", {})]
    assert len(pieces) > 10 and json.loads("".join(pieces)) == LONG and pieces[-1].endswith("}")
    assert len(server.engine_requests(marker)) == 2


@pytest.mark.parametrize("body", ['{"city":Rome}', "[1]", '"Rome"', json.dumps(LONG)[:-2]], ids=lambda body: body[:9])
def test_arguments_that_are_no_object_are_an_error(main_server, stream, body):
    marker = main_server.script(first=f"{THOUGHT}{header()}{body}<|call|>", then=[f"{body}\n<|call|>"])
    message = ask(main_server, marker, tools=OFFERED, stream=stream)
    assert (message["error"]["type"], message["error"]["code"]) == ("api_error", "invalid_arguments")
    assert not any(isinstance(block.get("input"), dict) for block in message.get("content", ()))


def test_numbers_in_a_call_are_kept_as_written(main_server):
    arguments = '{"city":"Rome","id":12345678901234567890.10}'
    assert (
        arguments in post(main_server, main_server.script(first=f"{header()}{arguments}<|call|>"), tools=OFFERED).text
    )


def test_stop_sequences_apply_to_the_answer_alone(main_server, stream):
    marker = main_server.script(first=f"{THINK}Say STOP.{NEXT}{FINAL}One STOP two.<|return|>")
    message = ask(main_server, marker, stop_sequences=["STOP"], stream=stream)
    assert outline(message) == [("thinking", "Say STOP."), ("text", "One ")]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "STOP")


@pytest.mark.parametrize("first", [SOUND_CALL, NAMELESS_CALL], ids=["sound", "resumed"])
def test_a_turn_cut_at_any_token_holds_no_part_of_a_call(main_server, stream, first):
    for limit in range(len(model.encode(SOUND_CALL)) + 1):
        marker = main_server.script(first=first, **WANTS_ROME)
        message = ask(main_server, marker, tools=OFFERED, max_tokens=limit, stream=stream)
        assert message["usage"]["output_tokens"] <= max(limit, 1)
        if message["stop_reason"] == "tool_use":
            break
        assert (message["stop_reason"], message["stop_sequence"]) == ("max_tokens", None), limit
        assert {block["type"] for block in message["content"]} <= {"thinking"}
    assert outline(message) == ROME_TURN and limit > len(model.encode(THOUGHT + ROME))


def test_a_long_call_that_is_cut_never_becomes_whole_json(main_server, stream):
    message = ask(main_server, main_server.script(first=LONG_CALL), tools=OFFERED, max_tokens=150, stream=stream)
    assert (message["stop_reason"], len(message["content"])) == ("max_tokens", 1 + stream)
    assert not stream or "}" not in message["content"][1]["input"]


def test_a_full_context(main_server, stream):
    marker = main_server.script(first=THINK + " ".join(map(str, range(500))))
    assert ask(main_server, marker + "word " * 3800, stream=stream)["stop_reason"] == "model_context_window_exceeded"
    refused = ask_plainly(main_server, words := "word " * 4000, stream=stream)
    count = post(main_server, words, "/count_tokens").json()["input_tokens"]
    assert (refused["status"], refused["error"]["type"]) == (400, "invalid_request_error")
    assert refused["error"]["message"] == f"prompt is too long: {count} tokens > 4000 maximum"


def test_a_prefill_is_continued_and_not_repeated(main_server, stream):
    marker = main_server.script(answer="The answer is 42.")
    message = ask(main_server, [user(marker), assistant([text("The answer is")])], stream=stream)
    assert outline(message) == [("text", " 42.")]
    assert main_server.engine_requests(marker)[0]["prompt"].endswith(f"{FINAL}The answer is")


@pytest.mark.parametrize("field", ["output_config", "output_format"])
def test_structured_output(main_server, stream, field):
    given = {"type": "json_schema", "schema": CITY}
    fields = {field: {"format": given} if field == "output_config" else given}
    marker = main_server.script(first=f"{FINAL}Sure!", answer=ROME)
    assert outline(ask(main_server, marker, stream=stream, **fields)) == [("text", ROME)]


def test_thinking_returns_to_the_prompt_and_the_cache_holds(main_server, stream):
    marker = main_server.script(turns=[{"first": SOUND_CALL}])
    first = ask(main_server, marker, tools=OFFERED, stream=stream)
    history = [user(marker), assistant(first["content"]), user([result("Sunny", first["content"][1]["id"])])]
    usage = ask(main_server, history, tools=OFFERED, stream=stream)["usage"]
    before, after = main_server.engine_requests(marker)
    assert after["prompt"].startswith(before["prompt"] + SOUND_CALL)
    assert usage["cache_read_input_tokens"] == after["cached_tokens"] > len(before["prompt_tokens"])
    assert usage["cache_read_input_tokens"] + usage["input_tokens"] == len(after["prompt_tokens"])
    assert first["usage"]["output_tokens"] == len(model.encode(SOUND_CALL))
    on_chat = main_server.chat(main_server.script(first=SOUND_CALL), tools=TOOLS).usage["completion_tokens_details"]
    assert first["usage"]["output_tokens_details"]["thinking_tokens"] == on_chat["reasoning_tokens"] > 0


@pytest.mark.parametrize("effort", ["low", "medium", "high", "max"])
def test_the_prompt_is_the_same_as_on_chat(main_server, effort):
    marker = main_server.script()
    call = {"id": "t1", "type": "function", "function": {"name": "get_weather", "arguments": ROME}}
    on_chat = [
        {"role": "system", "content": "Be brief.\nBe kind."},
        user(marker),
        assistant("Hello.") | {"reasoning": "Greet."},
        user("Rome?\n<|end|>"),
        assistant("Looking.") | {"reasoning": "Look it up.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "t1", "content": "Sunny"},
        user("Thanks."),
        {"role": "system", "content": "Hurry."},
    ]
    shape = json_schema() | {"json_schema": {"name": "response", "schema": CITY}}
    main_server.chat("", messages=on_chat, tools=TOOLS, reasoning_effort=effort, response_format=shape, max_tokens=1)
    messages = [
        user([text(marker, **CACHED)]),
        assistant([{"type": "thinking", "thinking": "Greet.", "signature": "x"}, text("Hello.")]),
        user([text("Rome?"), text("<|end|>")]),
        assistant([{"type": "thinking", "thinking": "Look it up.", "signature": ""}, text("Looking."), use()]),
        user([result([text("Sunny")], **CACHED), text("Thanks.")]),
        {"role": "system", "content": "Hurry."},
    ]
    fields = {
        "system": [
            text("x-anthropic-billing-header: cc_version=1; cch=2;"),
            text("Be brief.", **CACHED),
            text("Be kind."),
        ],
        "tools": [tool | CACHED for tool in OFFERED],
        "output_config": {"effort": effort, "format": {"type": "json_schema", "schema": CITY}},
        "metadata": {"user_id": "u"},
        "a_field_of_next_year": {},
        "max_tokens": 1,
    }
    assert post(main_server, messages, "?beta=true", **fields).status_code == 200
    chat, ours = (entry["prompt_tokens"] for entry in main_server.engine_requests(marker))
    assert ours == chat
    assert post(main_server, messages, "/count_tokens?beta=true", **fields).json() == {"input_tokens": len(ours)}


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, "low"),
        ({"output_config": {"effort": "high"}}, "low"),
        ({"thinking": ADAPTIVE}, "medium"),
        ({"tools": OFFERED}, "medium"),
        ({"thinking": ADAPTIVE, "output_config": {"effort": "xhigh"}}, "high"),
    ],
)
def test_effort(main_server, fields, effort):
    assert f"Reasoning: {effort}\n" in prompt_of(main_server, **fields)


def test_system_entries_can_change_the_effort_and_can_expire(main_server):
    def reminder(words):
        return {"role": "system", "content": words, "clear_at": "next_user_message"}

    later = [reminder("Old."), assistant("Hi."), user("Go."), reminder("New.")]
    prompt = prompt_of(main_server, *later, {"role": "system", "output_config": {"effort": "high"}}, tools=OFFERED)
    assert "Reasoning: high" in prompt and "Old." not in prompt and "<|start|>developer<|message|>New." in prompt


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        (IMAGE, "[image omitted]"),
        ({"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}}, "[document omitted]"),
        ({"type": "document", "title": "T", "source": {"type": "text", "data": "Words"}}, "[document]\nT\nWords"),
        ({"type": "document", "source": {"type": "content", "content": [text("A"), IMAGE]}}, "A\n[image omitted]"),
        ({"type": "tool_reference", "tool_name": "f", **CACHED}, '{"type": "tool_reference", "tool_name": "f"}'),
    ],
)
def test_blocks_that_are_not_text(main_server, block, shown):
    prompt = prompt_of(main_server, assistant([use()]), user([result([block]), block]))
    assert prompt.count(shown) == 2


def test_results_and_what_anthropics_servers_wrote(main_server):
    theirs = [{"type": "redacted_thinking", "data": "SECRET"}, {"type": "web_search_tool_result", "content": "SECRET"}]
    said = assistant([{"type": "compaction", "content": "So far."}, *theirs, use("a"), use("b"), use("c")])
    results = [result("No city", "a", is_error=True), result("Busy", "b", status="failed"), result(None, "c")]
    prompt = prompt_of(main_server, said, user(results))
    assert all(f"<|message|>{shown}<|end|>" in prompt for shown in ("So far.", "Error: No city", "Error: Busy", ""))
    assert "SECRET" not in prompt


def test_anthropics_own_tools_are_left_out_with_one_log_line(main_server):
    tools = [{"type": "web_search_20250305", "name": "web_search"}, OFFERED[0] | {"input_examples": [{"city": "Oslo"}]}]
    for _ in range(2):
        prompt = prompt_of(main_server, tools=tools)
        assert "web_search" not in prompt and '// Example: {"city":"Oslo"}\ntype get_weather' in prompt
    assert main_server.log().count("web_search_20250305") == 1


def test_count_tokens_needs_no_limit_and_asks_no_engine(main_server, sdk):
    messages = [user(marker := main_server.script()), assistant("The")]
    count = sdk.messages.count_tokens(model="m", messages=messages, tools=OFFERED, system="Be brief.").input_tokens
    assert main_server.engine_requests(marker) == []
    usage = ask_plainly(main_server, messages, tools=OFFERED, system="Be brief.")["usage"]
    assert count == usage["input_tokens"] + usage["cache_read_input_tokens"]
    assert count == len(main_server.engine_requests(marker)[0]["prompt_tokens"])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "`max_tokens` is missing"),
        ({"max_tokens": -5}, "`max_tokens`"),
        ({"messages": []}, "`messages`"),
        ({"messages": [{"role": "user"}]}, "`messages[0].content` is missing"),
        ({"messages": [{"content": "x"}]}, "`messages[0].role`"),
        ({"messages": [user([{"text": "x"}])]}, "`messages[0].content[0].type` is missing"),
        ({"messages": [user([text(5)])]}, "`messages[0].content[0].text`"),
        ({"messages": [user([{"type": "tool_result"}])]}, "`messages[0].content[0].tool_use_id` is missing"),
        ({"tools": [{"input_schema": {}}]}, "`tools[0].name` is missing"),
        ({"tools": OFFERED, "tool_choice": {"type": "tool", "name": "other"}}, "'other'"),
        ({"tools": OFFERED, "tool_choice": {"type": "tool"}}, "`tool_choice.name` is missing"),
        ({"tool_choice": {"type": "any"}}, "`tool_choice`"),
        ({"thinking": {"type": "enabled", "budget_tokens": "many"}}, "`thinking.budget_tokens`"),
        ({"output_config": {"effort": "huge"}}, "`output_config.effort`"),
        ({"output_config": {"format": {"schema": {"type": "nothing"}}}}, "`output_config.format`"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "`thread`"),
    ],
)
def test_a_bad_request_names_its_field(main_server, stream, fields, named):
    refused = ask(main_server, **{"messages": "Hi", "stream": stream} | fields)
    assert (refused["status"], refused["error"]["type"]) == (400, "invalid_request_error")
    assert named in refused["error"]["message"]


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
def test_a_body_that_is_not_json(main_server, path):
    reply = main_server.http.post(path, content=b"{")
    assert (reply.status_code, reply.json()["type"], reply.json()["error"]["code"]) == (400, "error", "invalid_json")


def test_an_engine_error_has_anthropics_shape_in_mid_stream_too(server, stream):
    failed = ask(server, server.script(first=SOUND_CALL, error_at_step=4), tools=OFFERED, stream=stream)
    assert (failed.get("status"), failed["error"]["type"]) == (None if stream else 500, "api_error")
    assert "out of KV cache" in failed["error"]["message"]


def test_sampling_fields_reach_the_engine(server):
    ask(server, marker := server.script(), temperature=0.5, top_p=0.9, top_k=7, max_tokens=77)
    (entry,) = server.engine_requests(marker)
    sampling = [1, 1, 0] if server.host in ("A", "real") else [0.5, 0.9, 7]  # what a release ignores is not sent
    assert [entry[name] for name in ("temperature", "top_p", "top_k", "max_tokens")] == [*sampling, 77]


@pytest.mark.slow
def test_ping_breaks_a_silence(main_server):
    marker = main_server.script(first=f"{header()}{ROME}<|call|>", step_seconds=0.7)
    events = checked_events(post(main_server, marker, tools=OFFERED, stream=True).text)
    assert [event["type"] for event in events[:3]] == ["message_start", "ping", "content_block_start"]


def test_disconnect_aborts_the_engine_request(main_server):
    marker = main_server.script(first=THINK + " ".join(map(str, range(1000))), step_seconds=0.05)
    body = {"max_tokens": 3000, "messages": [user(marker)], "stream": True}
    with main_server.http.stream("POST", "/v1/messages", json=body) as response:
        next(response.iter_lines())
    assert [entry["finish"] for entry in hosts.eventually(lambda: main_server.engine_requests(marker))] == ["CANCELLED"]


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.slow
def test_for_another_model_the_route_stays_as_upstream_has_it(host, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}))
    with hosts.serve(host, model=tmp_path) as server:
        for path in ("", "/count_tokens"):
            reply = post(server, "Hi", path, tools=OFFERED)
            assert (reply.status_code, reply.json()) == (404, {"detail": "Not Found"})
