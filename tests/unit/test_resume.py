import json

import pytest

from cpu_rig import model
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
    WANTS_ROME,
    header,
    tool,
)
from support.mutations import framing_mutations
from support.turns import healthy, play
from trtllm_harmony_fix.turn.engine import Refusal

CALL = [("get_weather", ROME)]
ROME_MODEL = healthy(**WANTS_ROME)
BAD_JSON = f'{THOUGHT}{header()}{{"city":"Rome"<|call|>'


def test_a_sound_turn_is_one_request():
    assert play(SOUND_CALL).engine.prefixes == [""]


@pytest.mark.parametrize("tools", [[tool()], [tool(), tool("get_tides")]])
def test_any_one_damaged_framing_token_still_gives_the_call(tools):
    for tokens in framing_mutations(every=True):
        played = play(tokens, ROME_MODEL, tools=tools)
        assert [(name, text.strip()) for name, text in played.calls] == CALL, model.ENCODING.decode(tokens)
        assert "functions" not in played.result.content


@pytest.mark.parametrize(
    ("first", "fields", "continues_from"),
    [
        (NAMELESS_CALL, {}, THOUGHT + "<|channel|>commentary to=functions"),
        (f"{THOUGHT}{header()}<|call|>", {}, THOUGHT + header()),
        (f'{THOUGHT}{header()}{{"ci{"!" * 99}', {}, THOUGHT + header()),
        (f"{THINK}Need the weather.<|return|>", {}, THOUGHT),
        (f"{THINK}Need the{'!' * 99}", {}, f"{THINK}Need the"),
        ("<|channel|>" + "!" * 999, {}, THINK),
        (SOUND_CALL, {"tool_choice": "none"}, THOUGHT + FINAL),
        (SOUND_CALL, {"tools": []}, THOUGHT + FINAL),
    ],
)
def test_resume_puts_in_as_much_of_the_header_as_is_known(first, fields, continues_from):
    played = play(first, ROME_MODEL, **fields)
    assert played.engine.prefixes == ["", continues_from]
    assert (played.result.reasoning, played.calls) == ("Need the weather.", [] if fields else CALL)


def test_the_prefix_is_cut_where_the_tokenizer_would_cut():
    prefix = list(play(NAMELESS_CALL, ROME_MODEL).engine.submissions[1].prefix)
    assert prefix == model.encode(SOUND_CALL)[: len(prefix)]


@pytest.mark.parametrize(
    ("first", "note"),
    [(SOUND_CALL.replace("get_weather", "forecast"), "functions.get_weather, functions.get_tides"), (BAD_JSON, "JSON")],
)
def test_a_wrong_choice_gets_a_note_that_the_client_never_sees(first, note):
    played = play(first, ROME_MODEL)
    added = played.engine.prefixes[1].removeprefix(THOUGHT)
    assert added.startswith(THINK) and added.endswith(NEXT) and note in added
    assert (played.result.reasoning, played.calls) == ("Need the weather.", CALL)


def test_marker_like_text_stays_text_in_a_resume():
    played = play(NAMELESS_CALL.replace("Need", "<\\|end\\|> Need"), ROME_MODEL)
    assert list(played.engine.submissions[1].prefix).count(200007) == 1


@pytest.mark.parametrize("case", [c for c in CASES if c["expect"]["outcome"] == "unrecoverable"], ids=lambda c: c["id"])
@pytest.mark.parametrize("resumes", [1, 2, 4])
def test_a_model_that_never_heals_is_asked_something_new_each_time_and_then_fails(case, resumes):
    fields = {"tools": [{"function": t} for t in case["tools"]], "tool_choice": case["tool_choice"]}
    fields["response_format"] = case.get("response_format")
    played, at_once = (play(case["output"], resumes=count, **fields) for count in (resumes, 0))
    assert len(played.engine.prefixes) == 1 + resumes
    if at_once.code == "invalid_arguments":
        assert played.calls[0][1] == case["output"].rpartition("<|message|>")[2].removesuffix("<|call|>")
    else:
        assert played.code == at_once.code


def test_a_model_that_is_a_function_of_its_prompt_gets_a_second_way_out():
    def needs_a_note(prefix):
        return ROME_MODEL(prefix) if "must name" in prefix else ".!!!<|message|>"

    assert play(NAMELESS_CALL, needs_a_note).calls == CALL


def test_json_that_is_still_bad_after_one_resume_goes_out_as_written_unless_strict():
    def again(prefix):
        return f'{header()}{{"city":Rome}}<|call|>'

    played = play(BAD_JSON, again)
    assert (played.calls, len(played.engine.prefixes)) == ([("get_weather", '{"city":Rome}')], 2)
    assert "invalid_arguments" in played.faults
    assert play(BAD_JSON, again, tools=[tool(strict=True)]).code == "invalid_arguments"


def test_earlier_calls_and_sent_text_are_kept_once():
    oslo = '{"city":"Oslo"}'
    first = f"{THOUGHT}<|channel|>commentary<|message|>Wait.{NEXT}{header()}{oslo}{NEXT}{header('!!!')}"
    played = play(first, ROME_MODEL)
    assert (played.calls, played.result.content) == ([("get_weather", oslo), *CALL], "Wait.")


def test_an_answer_goes_on_from_where_the_loop_began():
    played = play(f"{THOUGHT}{FINAL}It is{'!' * 99}", healthy(answer="It is sunny."), stream=True)
    assert played.result.content == "It is sunny." and played.engine.submissions[1].answer == "begun"


def test_a_loop_after_a_whole_answer_or_call_repeats_neither():
    assert play(f"{THOUGHT}{FINAL}Hi.<|end|>{'!' * 99}", healthy(answer="Hi.")).result.content == "Hi."
    assert play(SOUND_CALL.replace("<|call|>", "<|end|>" + "!" * 99), ROME_MODEL).calls == CALL


def test_usage_and_max_tokens_count_the_tokens_kept():
    played = play(NAMELESS_CALL, ROME_MODEL, max_tokens=100)
    kept = len(model.encode(f"{THINK}Need the weather.<|end|>"))
    assert played.engine.submissions[1].max_tokens == 100 - kept
    assert played.result.tokens == kept + len(model.encode(ROME_MODEL(played.engine.prefixes[1])))
    assert played.turn.history.discarded_tokens == played.engine.generated - played.result.tokens
    exhausted = play(f"{THINK}Hm.<|return|>", ROME_MODEL, max_tokens=6)
    assert (exhausted.result.finish_reason, len(exhausted.engine.prefixes)) == ("length", 1)


def test_a_resume_that_does_not_fit_ends_in_length():
    played = play(NAMELESS_CALL, ROME_MODEL, room=5)
    assert (played.result.finish_reason, played.result.reasoning, played.calls) == ("length", "Need the weather.", [])
    assert played.faults == ["irregular_header", "missing_recipient", "resume_too_long"]


def test_a_loop_in_the_header_is_caught_within_64_tokens():
    played = play("<|channel|>" + "!" * 4000, resumes=0)
    assert played.code == "token_loop" and played.engine.generated <= 64


@pytest.mark.parametrize(
    "unit",
    ["Wait, let me check that again. ", "no ", " ".join(f"step {n}," for n in range(150)), f"Hm, no.{NEXT}{THINK}"],
    ids=["sentence", "word", "paragraph", "message"],
)
def test_reasoning_that_repeats_itself_is_cut_and_resumed(unit):
    played = play(f"{THINK}Start. {unit * (60_000 // len(unit))}", ROME_MODEL)
    assert (played.calls, played.faults) == (CALL, ["reasoning_loop"])
    assert len(played.result.reasoning) < 8000 and played.engine.prefixes[1].count(unit) < 4


@pytest.mark.parametrize("text", ["| 0 | 0 |\n" * 900, "=" * 9000, "0, " * 3000, "hello " * 500, "!" * 31 + " ok"])
def test_honest_repetition_is_never_cut(text):
    assert play(f"{THOUGHT}{FINAL}{text}<|return|>").result.content == text
    arguments = json.dumps({"city": text})
    assert play(f"{THOUGHT}{header()}{arguments}<|call|>").calls == [("get_weather", arguments)]


def test_long_reasoning_that_only_nearly_repeats_is_left_alone():
    counting = "".join(f"Row {n} is the same as the others, so go on to the next. " for n in range(900))
    assert play(f"{THINK}{counting}{NEXT}{FINAL}Done.<|return|>").faults == []


@pytest.mark.parametrize("fields", [{}, {"tools": []}])
def test_the_error_names_each_tool_that_was_not_offered(fields):
    played = play(f"{header('sky:forecast')}{ROME}<|call|>", lambda _: f"{header('radar')}{ROME}<|call|>", **fields)
    assert "'sky:forecast'" in str(played.error) and "'radar'" in str(played.error)


WITH_GRAMMAR = {"settings": {"has_grammar": True}, "tools": [tool(strict=True)]}


@pytest.mark.parametrize("body", ['{"city":"Ro"me"}', '{"city":7}', "", '{"ci' + "!" * 99])
def test_a_call_that_is_written_again_is_held_to_its_schema_where_the_engine_can(body):
    first = f"{THOUGHT}{header()}{body}<|call|>"
    played = play(first, ROME_MODEL, **WITH_GRAMMAR)
    assert [submission.arguments_schema for submission in played.engine.submissions] == [None, CITY]
    assert played.calls == CALL and played.engine.prefixes[1].endswith(header())
    assert play(first, ROME_MODEL, tools=[tool(strict=True)]).engine.submissions[1].arguments_schema is None


@pytest.mark.parametrize("error", [Refusal("Guided decoding error: Unsupported type"), RuntimeError("no grammar")])
def test_a_grammar_that_the_engine_cannot_use_costs_neither_the_call_nor_a_resume(error):
    played = play(BAD_JSON, ROME_MODEL, resumes=1, grammar_error=error, **WITH_GRAMMAR)
    assert (played.calls, played.faults) == (CALL, ["invalid_arguments", "grammar_failed"])
