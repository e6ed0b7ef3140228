"""What a healthy model writes on purpose is never treated as damage."""

import json
import random

import pytest

from support import corpus
from support.harmony import FINAL, NEXT, ROME, SAY, SOUND_CALL, THINK, THOUGHT, WANTS_ROME, header, json_schema, tool
from support.turns import healthy, play, the_same_again

CALL = [("get_weather", ROME)]
ANSWERS = healthy(answer="Paris.", call_if_forced={"name": "get_weather", "arguments": {"city": "Rome"}})
QUOTABLE = ["<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|startoftext|>"]


def test_real_text_arrives_whole():
    packages = ("jsonschema*", "pydantic*", "idna*", "regex*", "click*", "openai-*", "httpx*", "hypothesis-*")
    texts = corpus.texts([path for name in packages for path in corpus.PACKAGES.glob(name)], 60)
    played = [(str(path), corpus.what_went_wrong(text[:4000], n)) for n, (path, text) in enumerate(texts)]
    assert len(played) == 60 and not [entry for entry in played if entry[1]]


@pytest.mark.parametrize(("later", "content", "calls"), [(ANSWERS, "Paris.", []), (healthy(**WANTS_ROME), "", CALL)])
def test_after_json_that_may_be_a_remark_the_model_chooses(later, content, calls):
    played = play(f'{THOUGHT}{SAY}{{"plan":"look up"}}{NEXT}{FINAL}Paris.<|return|>', later)
    assert (played.result.content, played.calls) == (content, calls) and played.engine.prefixes[1].endswith(NEXT)


def test_json_on_commentary_that_ends_the_turn_is_the_answer():
    played = play(f'{THOUGHT}{SAY}{{"answer":"Paris"}}<|return|>', ANSWERS)
    assert (played.result.content, played.calls, played.engine.prefixes) == ('{"answer":"Paris"}', [], [""])


@pytest.mark.parametrize("size", [1, 6])
@pytest.mark.parametrize(
    "text",
    [
        *(form.format(marker) for marker in QUOTABLE for form in ("Use {} to do it.", "It is `{}`", "It is {}.")),
        "They are " + ", ".join(QUOTABLE) + " and more",
        "Write <|end|><|start|> between them",
        "So <|channel|>analysis is for thinking, and <|constrain|>json<|message|> for calls.",
        "Then <|start|>assistant follows",
        "A<|end|>🦩",
    ],
)
def test_a_quoted_framing_token_is_kept_as_text(text, size):
    said = play(f"{THOUGHT}{FINAL}{text}<|return|>", sizes=[size])
    assert (said.result.content, said.faults) == (text, ["quoted_token"])
    for arguments in (json.dumps({"city": text}, ensure_ascii=False), f'{{"city":"{"a b " * 50}{text}"}}'):
        first = f"{THOUGHT}{header()}{arguments}<|call|>"
        called = play(first, the_same_again(first), sizes=[size], stream=True)
        assert (called.calls, called.faults) == ([("get_weather", arguments)], ["quoted_token", "in_doubt"])
    as_json = json.dumps({"city": text}, ensure_ascii=False)
    first = f"{FINAL}{as_json}<|return|>"
    assert play(first, the_same_again(first), response_format=json_schema(strict=True)).result.content == as_json


@pytest.mark.parametrize(
    "ending",
    [
        "<|end|><|return|>",
        "<|end|>\n<|return|>",
        f"<|end|>.\n<|start|>assistant{THINK}Secret.<|end|>",
        f"<|end|>{THINK}Secret.<|end|>",
        f"<|start|>assistant{THINK}Secret.<|end|>",
        f"{THINK}Secret.<|end|>",
        f"{NEXT}<|channel|>analysis Secret.<|end|>",
        "<|end|><|start|>user<|message|>Secret.<|end|>",
        "<|constrain|>",
    ],
)
def test_a_framing_token_that_a_header_or_the_end_follows_is_framing(ending):
    assert play(f"{FINAL}Hi.{ending}").result.content == "Hi."


@pytest.mark.parametrize(
    "data",
    [
        "\n".join([" ".join("0" * 30)] * 30),
        json.dumps([[0] * 100] * 100),
        "ACGT" * 5000,
        "gattaca" * 2000,
        "|  |  |  |\n" * 200,
        "| none | none | not known yet | none |\n" * 500,
        "null, " * 2000,
        "-" * 20_000,
        "the same line again\n" * 200,
    ],
    ids=lambda data: data[:12],
)
def test_data_that_repeats_by_nature_is_kept(data):
    played = play(f"{THINK}{data} So.{NEXT}{FINAL}Done.<|return|>")
    assert (played.result.reasoning, played.faults) == (f"{data} So.", [])


def test_even_data_is_cut_at_last_unless_the_cut_is_off():
    first = f"{THINK}{'0 1 ' * 15_000}{NEXT}{FINAL}Done.<|return|>"
    assert play(first, ANSWERS).faults == ["reasoning_loop"]
    assert play(first, settings={"loop_limits": None}).result.reasoning == "0 1 " * 15_000


@pytest.mark.parametrize("damage", [header("!!!"), f"{header()}{{city}}<|call|>", f"{THINK}Again{'!' * 99}"])
def test_the_same_call_twice_arrives_twice(damage):
    assert play(f"{THOUGHT}{header()}{ROME}{NEXT}{damage}", healthy(**WANTS_ROME)).calls == CALL * 2


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "number", "multipleOf": 0.01}, [f"{n / 100:.2f}" for n in random.Random(0).sample(range(9999), 40)]),
        ({"type": "string", "nullable": True}, ["null"]),
        ({"type": "object", "patternProperties": {r"^\p{L}+$": {"type": "integer"}}}, ['{"é":1}']),
    ],
)
def test_a_sound_value_passes_its_strict_schema(schema, values):
    tools = [tool(parameters={"type": "object", "properties": {"v": schema}}, strict=True)]
    for value in values:
        played = play(f'{header()}{{"v":{value}}}<|call|>', tools=tools)
        assert (played.calls, played.faults) == ([("get_weather", f'{{"v":{value}}}')], [])


def test_what_we_cannot_judge_is_delivered_and_counted():
    tools = [tool(parameters={"properties": {"city": {"pattern": "^(a|a)+$"}}}, strict=True)]
    arguments = json.dumps({"city": "a" * 60 + "b"})
    played = play(f"{header()}{arguments}<|call|>", tools=tools)
    assert (played.calls, played.faults) == ([("get_weather", arguments)], ["schema_check_failed"])
    assert played.turn.history.outcome == "clean"


def test_the_requests_own_limits_are_no_damage():
    extra = play(f"{SOUND_CALL}<|start|>assistant{header()}{ROME}<|call|>", parallel_tool_calls=False, stops=False)
    over = play(f"{THINK}One two three.{NEXT}{FINAL}Hi.<|return|>", thinking_token_budget=1, room=0)
    assert (extra.faults, over.faults) == (["extra_call"], ["budget_not_enforced"])
    assert all(p.turn.history.outcome == "clean" and not p.turn.history.was_damaged for p in (extra, over))


@pytest.mark.parametrize(
    ("first", "fields", "is_blamed"),
    [
        (SOUND_CALL.replace("get_weather", "!!!"), {}, True),
        (SOUND_CALL.replace("get_weather", "forecast"), {}, False),
        (SOUND_CALL.replace('"Rome"', "7"), {"tools": [tool(strict=True)]}, False),
        (SOUND_CALL, {"tool_choice": "none"}, False),
        (f"{SAY}{ROME}<|end|>", {}, False),
        (f"{FINAL}No.", {"response_format": json_schema()}, False),
    ],
)
def test_only_broken_framing_is_blamed_on_speculation(first, fields, is_blamed):
    error = play(first, resumes=0, **fields).error
    assert ("speculation" in str(error)) == is_blamed


MUSING = "We have it all. Make a table."


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("rest", "reasoning", "content"),
    [
        (f"{NEXT}{header()}{ROME}<|call|>", "", MUSING),
        (f"{NEXT}{header('!!!')}", "", MUSING),
        (f'{NEXT}{header()}{{"city":"{"a b " * 50}"}}<|call|>', "", MUSING),
        (f"{NEXT}{FINAL}Here.<|return|>", MUSING, "Here."),
        (f"{NEXT}{THINK}So.{NEXT}{header()}{ROME}<|call|>", f"{MUSING}\nSo.", ""),
        (f"{NEXT}{FINAL}<|return|>", "", MUSING),
        ("<|return|>", "", MUSING),
        ("<|end|>", "", MUSING),
    ],
    ids=["call", "resumed", "long call", "answer", "reasoning", "empty answer", "return", "nothing"],
)
def test_what_follows_commentary_that_opens_a_turn_says_what_it_is(rest, reasoning, content, stream):
    result = play(f"{SAY}{MUSING}{rest}", healthy(**WANTS_ROME), stream=stream).result
    assert (result.reasoning, result.content) == (reasoning, content)


def test_an_opening_on_commentary_is_never_lost_to_a_limit_and_obeys_the_budget():
    output = f"{SAY}{MUSING}{NEXT}{FINAL}Here.<|return|>"
    assert play(output, max_tokens=9).result.reasoning == "We have it all."
    assert play(f"{SAY}{MUSING}{NEXT}{header('!!!')}", room=0).result.reasoning == MUSING
    cut = play(output, thinking_token_budget=2).result
    assert (cut.reasoning, cut.reasoning_tokens, cut.content) == ("We have", 2, "Here.")


def test_a_remark_after_reasoning_streams():
    played = play(f"{THOUGHT}{SAY}I will look that up for you now.{NEXT}{header()}{ROME}<|call|>", sizes=[1])
    assert played.sent_text()[-4:] == [" for", " you", " now", "."]


@pytest.mark.parametrize("text", ["a", "to", "final", "json is a format", "code: 1", "to=5", "functions.php is it"])
def test_a_body_may_start_with_a_headers_word(text):
    played = play(f"{THINK}{text}{NEXT}{FINAL}{text}<|return|>")
    assert (played.result.reasoning, played.result.content, played.faults) == (text, text, [])


@pytest.mark.parametrize("name", ["get_weather", "sky:weather", "sky/weather", "météo", "天気", "a@b+c(1)"])
@pytest.mark.parametrize(
    "form",
    [
        "<|channel|>commentary to=functions.{} <|constrain|>json",
        "<|channel|>analysis to=functions.{} code",
        "<|channel|>analysis to=functions.{}",
        " to=functions.{}<|channel|>analysis code",
        " to=functions.{}<|channel|>commentary",
    ],
)
def test_a_healthy_call_has_no_fault(form, name):
    played = play(f"{THOUGHT}{form.format(name)}<|message|>{ROME}<|call|>", tools=[tool(name)])
    assert (played.calls, played.faults, played.turn.history.outcome) == ([(name, ROME)], [], "clean")
