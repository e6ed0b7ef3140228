"""The rules of docs/how-it-works.md, on the cases and on further outputs of the same kinds."""

import json

import pytest

from cpu_rig import model
from support.harmony import CASES, FINAL, NEXT, ROME, SAY, SOUND_CALL, THINK, THOUGHT, TOOLS, header, tool
from support.turns import play

CALL = [("get_weather", ROME)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
@pytest.mark.parametrize("size", [1, 6, 1000])
def test_case(case, size):
    tokens, expect = model.encode(case["output"]), case["expect"]
    cut = {"max_tokens": len(tokens)} if case["engine_finish"] == "length" else {}
    fields = {"tools": [{"function": t} for t in case["tools"]], "tool_choice": case["tool_choice"], **cut}
    fields["response_format"] = case.get("response_format")
    played = play([*tokens, *[13] * len(cut)], None, sizes=[size], resumes=0, stops=False, **fields)
    assert played.turn.history.outcome.value == expect["outcome"]
    assert [{"name": name, "arguments": json.loads(text)} for name, text in played.calls] == expect["tool_calls"]
    if result := played.result:
        got = (result.reasoning or None, result.content or None, result.finish_reason)
        assert got == (expect["reasoning"], expect["content"], expect["finish_reason"])


@pytest.mark.parametrize(
    ("ending", "fault"),
    [
        (f"<|channel|>commentary get_weather<|message|>{ROME}<|call|>", "irregular_header"),
        (f"<|channel|>commentary functions.get_weather json<|message|>{ROME}<|call|>", "irregular_header"),
        (f"<|channel|>commentaryto=functions.get_weather<|message|>{ROME}<|call|>", "irregular_header"),
        (f"<|channel|>to=functions.get_weather commentary ??<|message|>{ROME}<|call|>", "irregular_header"),
        (f"<|channel|>commentary to=functions.get_weather {ROME}<|call|>", "missing_message_token"),
        (f"<|channel|>commentary to=functions.get_weather{ROME}<|call|>", "missing_message_token"),
        (f" to=functions.get_weather<|message|>{ROME}<|call|>", "wrong_channel"),
        (f"{header()}<|message|>{ROME}<|call|>", "stray_tokens"),
        (f"{header()}{ROME}}}\n]<|call|>", "trailing_brackets"),
        (f"{header()}{ROME}<|endoftext|>", "wrong_terminator"),
        (f"{SAY}{NEXT}{header()}{ROME}<|call|>", "empty_message"),
        (f"<|end|><|start|>user<|message|>Hi{NEXT}{header()}{ROME}<|call|>", "foreign_role"),
    ],
)
def test_call_with_one_reading_is_recovered(ending, fault):
    played = play(THOUGHT + ending, None)
    assert (played.calls, played.result.content, played.result.reasoning) == (CALL, "", "Need the weather.")
    assert fault in played.faults


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        (f"{header('get_weathe')}{ROME}<|call|>", "unknown_tool"),
        (f"{header('get_weather_now')}{ROME}<|call|>", "unknown_tool"),
        (f"{header('GET_WEATHER')}{ROME}<|call|>", "unknown_tool"),
        (f"{header('')}{ROME}<|call|>", "missing_recipient"),
        (f"<|channel|>commentary get_weather get_tides<|message|>{ROME}<|call|>", "ambiguous_recipient"),
        (f"{SAY}{ROME}<|end|>", "missing_recipient"),
        (f"{THINK}{ROME}<|call|>", "missing_recipient"),
        (f"{header()}<|call|>", "missing_arguments"),
        (f"{header()}{ROME}{ROME}<|call|>", "invalid_arguments"),
        (f"{header()}[{ROME}]<|call|>", "invalid_arguments"),
        (f'{header()}{{"city":NaN}}<|call|>', "invalid_arguments"),
        (f'{header()}{{"city":"Ro<|reserved_200013|>me"}}<|call|>', "invalid_arguments"),
        (f"{SAY}One moment.<|end|><|return|>", "no_answer"),
        (f"{FINAL}<|return|>", "no_answer"),
        ("<|channel|>commentary to<|return|>", "no_answer"),
        (f"{FINAL}Wow{'!' * 32}<|return|>", "token_loop"),
    ],
)
def test_anything_else_is_an_error(ending, code):
    assert play(THOUGHT + ending, resumes=0).code == code


def test_a_name_must_be_whole_even_when_one_tool_starts_another():
    tools = [tool("get"), tool("get_json"), tool("a.b")]
    for name in ("get", "get_json", "a.b"):
        assert play(f"{header(name)}{ROME}<|call|>", tools=tools).calls == [(name, ROME)]


def test_a_header_that_breaks_off_does_not_stand_for_empty_arguments():
    tools = [tool(parameters={})]
    assert play(f"{header()}<|call|>", tools=tools).calls == [("get_weather", "{}")]
    assert play("<|channel|>commentary to=functions.get_weather<|return|>", tools=tools, resumes=0).code


def test_reasoning_never_leaks_into_the_answer():
    played = play(f"<|channel|>analysis final<|message|>Secret.{NEXT}{FINAL}Hello.<|return|>")
    assert (played.result.reasoning, played.result.content) == ("Secret.", "Hello.")


def test_answer_can_follow_end_with_no_header():
    assert play(f"{THINK}Hm.<|end|>It is four.<|return|>").result.content == "It is four."


def test_a_short_run_of_bangs_is_text():
    assert play(f"{FINAL}Wow{'!' * 31}<|return|>").result.content == "Wow" + "!" * 31


def test_text_streams_at_once_and_in_whole_characters():
    played = play(f"{THINK}I 🦩 b{NEXT}{FINAL}𠮷田 c<|return|>", sizes=[1])
    assert played.sent_text() == ["I", " ", "🦩", " b", "𠮷", "田", " c"]


def test_no_cut_presents_part_of_a_call():
    length = len(model.encode(SOUND_CALL))
    for limit in range(1, length):
        result = play(SOUND_CALL, max_tokens=limit, tools=TOOLS).result
        assert (result.finish_reason, result.calls, result.content, result.tokens) == ("length", [], "", limit)
    assert play(SOUND_CALL, max_tokens=length).calls == CALL


@pytest.mark.parametrize(
    ("stop", "include", "content"),
    [
        (["two th"], False, "One "),
        (["wo"], True, "One two"),
        (["three", "two"], False, "One "),
        (["four. x"], False, None),
    ],
)
def test_stop_strings(stop, include, content):
    output = f"{THINK}One two three.{NEXT}{FINAL}One two three four.<|return|>"
    played = play(output, stop=stop, include_stop_str_in_output=include)
    assert (played.result.reasoning, played.result.content) == ("One two three.", content or "One two three four.")
    assert (played.result.finish_reason, played.faults) == ("stop", [])


def test_stop_string_at_the_very_start_is_no_fault():
    played = play(f"{FINAL}Hello.<|return|>", stop="Hello")
    assert (played.result.content, played.result.finish_reason, played.faults) == ("", "stop", [])
