"""tool_choice, strict tools, the thinking budget and structured output."""

import pytest

from cpu_rig import model
from support.harmony import FINAL, NEXT, ROME, SAY, SOUND_CALL, THINK, THOUGHT, WANTS_ROME, header, json_schema, tool
from support.turns import healthy, play

CALL = [("get_weather", ROME)]
ROME_MODEL = healthy(**WANTS_ROME)
NAMED = {"type": "function", "function": {"name": "get_weather"}}
LONG_THOUGHT = " ".join(["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"] * 3)


@pytest.mark.parametrize("choice", ["required", NAMED])
@pytest.mark.parametrize("ending", [f"{FINAL}No need.<|return|>", "<|channel|>final No need.<|return|>"])
def test_a_required_call_replaces_the_answer_and_uses_no_resume(choice, ending):
    played = play(THOUGHT + ending, ROME_MODEL, tool_choice=choice, resumes=0)
    assert (played.calls, played.result.content, played.result.reasoning) == (CALL, "", "Need the weather.")
    assert not played.engine.submissions[1].after_damage


def test_a_named_tool_replaces_another():
    played = play(SOUND_CALL.replace("get_weather", "get_tides"), ROME_MODEL, tool_choice=NAMED, resumes=0)
    assert (played.calls, played.engine.prefixes[1]) == (CALL, THOUGHT + header())
    assert play(SOUND_CALL, tool_choice=NAMED).engine.prefixes == [""]


def test_parallel_tool_calls_false_keeps_the_first():
    two = SOUND_CALL.replace("<|call|>", f'{NEXT}{header("get_tides")}{{"city":"Oslo"}}<|call|>')
    assert len(play(two).calls) == 2
    played = play(two, parallel_tool_calls=False)
    assert played.calls == CALL and "extra_call" in played.faults


def test_only_a_strict_tool_is_held_to_its_schema():
    wrong = SOUND_CALL.replace('"Rome"', "7")
    assert play(wrong).calls == [("get_weather", '{"city":7}')]
    played = play(wrong, ROME_MODEL, tools=[tool(strict=True)])
    assert (
        played.calls == CALL and "$.city" in played.engine.prefixes[1] and '{"city":7}' not in played.engine.prefixes[1]
    )
    assert play(wrong, tools=[tool(strict=True)]).code == "arguments_break_schema"


@pytest.mark.parametrize("size", [1, 4, 6])
@pytest.mark.parametrize("budget", [0, 1, 5, 6, 7, 29])
def test_reasoning_ends_at_the_budget_exactly(budget, size):
    first = f"{THINK}{LONG_THOUGHT}{NEXT}{header()}{ROME}<|call|>"
    played = play(first, ROME_MODEL, sizes=[size], thinking_token_budget=budget, resumes=0)
    assert played.result.reasoning == model.ENCODING.decode(model.encode(LONG_THOUGHT)[:budget])
    assert (played.calls, played.result.reasoning_tokens, played.turn.history.outcome) == (CALL, budget, "clean")
    assert len(played.engine.prefixes) == (2 if budget else 1)


def test_reasoning_that_just_fits_is_one_request():
    assert play(f"{THINK}{LONG_THOUGHT}{NEXT}{FINAL}Hi.<|return|>", thinking_token_budget=30).engine.prefixes == [""]


@pytest.mark.parametrize("tools", [[], [tool()]])
def test_another_analysis_message_does_not_get_round_the_budget(tools):
    def thinks_whenever_it_can(prefix):
        if prefix.endswith(FINAL):
            return "Fine.<|return|>"
        return ("<|message|>Hm." + NEXT if prefix.endswith("commentary") else "") + THINK + LONG_THOUGHT

    first = f"{THINK}one two{NEXT}{THINK}{LONG_THOUGHT}"
    played = play(first, thinks_whenever_it_can, thinking_token_budget=4, resumes=0, tools=tools)
    assert played.result.reasoning == "one two\none two" and played.result.content.endswith("Fine.")


def test_reasoning_with_no_header_is_held_to_the_budget_too():
    played = play(f"{LONG_THOUGHT}{NEXT}{FINAL}Hi.<|return|>", thinking_token_budget=3)
    assert (played.result.reasoning, played.result.content) == ("one two three", "Hi.")


@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_cut_that_does_not_fit_lets_the_turn_run(budget):
    played = play(f"{THINK}{LONG_THOUGHT}{NEXT}{FINAL}Hi.<|return|>", thinking_token_budget=budget, room=3)
    assert (played.result.reasoning, played.result.content) == (LONG_THOUGHT, "Hi.")
    assert (played.faults, played.engine.prefixes) == (["budget_not_enforced"], [""])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("junk", [f"**Best{ROME}", f"```json\n{ROME}\n```", f"[Note] {ROME}", "{city}", "true story"])
def test_junk_before_the_json_is_never_sent(junk, stream):
    played = play(
        f"{THOUGHT}{FINAL}{junk}<|return|>", healthy(answer=ROME), response_format=json_schema(), stream=stream
    )
    assert (played.result.content, played.faults) == (ROME, ["invalid_answer"])
    assert played.engine.submissions[1].answer == "next" and junk not in played.engine.prefixes[1]


@pytest.mark.parametrize(
    ("answer", "strict"), [('{"city":"Ro', False), (ROME + " Enjoy.", False), ('{"city":7}', True)]
)
def test_a_bad_finished_answer_is_resumed_unless_it_was_streamed(answer, strict):
    arguments = (f"{THOUGHT}{FINAL}{answer}<|return|>", healthy(answer=ROME))
    assert play(*arguments, response_format=json_schema(strict=strict)).result.content == ROME
    assert play(*arguments, response_format=json_schema(strict=strict), stream=True).code == "invalid_answer"


@pytest.mark.parametrize(
    ("schema", "answer"), [({"type": "array"}, " [1, 2]"), ({"type": "integer"}, "7"), ({}, "null")]
)
def test_any_json_type_that_the_schema_allows(schema, answer):
    played = play(f"{FINAL}{answer}<|return|>", response_format=json_schema(schema, strict=True), stream=True)
    assert (played.result.content, played.faults) == (answer, [])


def test_no_way_of_ending_lets_an_unchecked_answer_out():
    bad_call = f"{FINAL}Junk.<|return|>", lambda prefix: f"{ROME}!{NEXT}{header()}!<|call|>"
    played = play(*bad_call, response_format=json_schema())
    assert (played.result.content, played.calls) == ("", [("get_weather", "!")])
    over_budget = f"{FINAL}{ROME}!{NEXT}{THINK}{LONG_THOUGHT}", healthy(answer=ROME)
    assert play(*over_budget, response_format=json_schema(), thinking_token_budget=2).result.content == ROME


def test_content_is_the_json_alone():
    output = f"{SAY}Here it comes.{NEXT}<|channel|>final <|constrain|>json<|message|>{ROME}<|return|>"
    result = play(output, response_format={"type": "json_object"}).result
    assert (result.reasoning, result.content) == ("Here it comes.", ROME)


def test_json_cut_by_max_tokens_is_length():
    result = play(f"{FINAL}{ROME}<|return|>", response_format=json_schema(strict=True), max_tokens=5).result
    assert (result.content, result.finish_reason) == ('{"city', "length")
