"""Long runs that say nothing are cut and resumed. Text that is blank, or repeats, on purpose is not."""

import json

import pytest

from cpu_rig import model
from support.harmony import FINAL, NEXT, ROME, SAY, THINK, THOUGHT, WANTS_ROME, header, json_schema
from support.turns import healthy, play
from trtllm_harmony_fix.harmony.events import CallStart
from trtllm_harmony_fix.harmony.faults import Fault

SPACE = " \n\t"
ADDRESS = "<|channel|>commentary to=functions.get_weather"
SHELL = {"type": "custom", "custom": {"name": "shell"}}
LOOPS = [
    *((start, SPACE) for start in ("", "<|channel|>", "<|channel|>final", ADDRESS, header(), FINAL, THINK, SAY)),
    *((header() + json, SPACE) for json in ("{", '{"city"', '{"city":', '{"city":"Rome"', ROME, f"{ROME}<|end|>")),
    (f'{ADDRESS} json{{"city":', SPACE),
    (ADDRESS, " to=functions.get_weather"),
    (ADDRESS, " We need to call it now."),
    (ADDRESS, " json {}"),
    ("", "<|channel|>commentary"),
    ("<|channel|>final", " final"),
    *(("", unit) for unit in (THINK + NEXT, SAY + NEXT, FINAL + NEXT, f"{THINK}\n{NEXT}", NEXT, "<|end|>", THINK)),
    (header() + ROME, NEXT + THINK),
    (header(), "<|message|>"),
]


@pytest.mark.parametrize(("size", "stream"), [(1, True), (6, True), (6, False)])
@pytest.mark.parametrize(("start", "unit"), LOOPS)
def test_a_run_that_says_nothing_is_cut_within_256_tokens_and_resumed(start, unit, size, stream):
    before = model.encode(THOUGHT + start)
    played = play([*before, *model.encode(unit) * 400], healthy(**WANTS_ROME), sizes=[size], stream=stream)
    assert (played.calls, played.result.content) == ([("get_weather", ROME)], "") and "token_loop" in played.faults
    assert sum(len(step.tokens) for step in played.turn.history.attempts[0]) <= len(before) + 256
    assert not any(isinstance(event, CallStart) for event in played.sent)


@pytest.mark.parametrize(("size", "stream"), [(1, True), (6, True), (100, False)])
@pytest.mark.parametrize("unit", ["}", " ...", " ,", "\u200b", f" {ROME}", " We need to call it now."])
@pytest.mark.parametrize("body", ["", ROME, '{"city":"Rome"]'])
def test_a_phrase_that_repeats_after_a_calls_json_has_ended_or_broken_is_a_loop(body, unit, size, stream):
    before = model.encode(THOUGHT + header())
    first = [*before, *model.encode(body), *model.encode(unit) * 3000]
    played = play(first, healthy(**WANTS_ROME), sizes=[size], stream=stream, max_tokens=2000)
    assert (played.calls, played.faults) == ([("get_weather", ROME)], ["token_loop"])
    assert played.turn.history.faults[Fault.TOKEN_LOOP] == len(before) + 256


@pytest.mark.parametrize("stream", [False, True])
def test_endless_brackets_after_a_long_call_are_cut_too(stream):
    value = {"city": " ".join(map(str, range(400))) + " Rome"}
    text = json.dumps(value, separators=(",", ":"))
    first = [*model.encode(header() + text), *model.encode("}") * 5000]
    played = play(first, healthy(call={"name": "get_weather", "arguments": value}), stream=stream, max_tokens=4000)
    assert (played.calls, played.faults) == ([("get_weather", text)], ["token_loop"])


@pytest.mark.parametrize("ending", ["", " " * 5 + "\n\t" * 80])
def test_json_that_repeats_is_no_loop_wherever_it_ends(ending):
    for count in [*range(50, 135), 250, 1000]:
        arguments = json.dumps({"city": [0] * count}, separators=(",", ":")) + ending
        played = play(f"{header()}{arguments}<|call|>")
        assert (played.calls, played.faults) == ([("get_weather", arguments)], [])


def test_a_string_that_repeats_in_broken_json_is_no_loop():
    played = play(header() + '{"city" "' + "la " * 600 + '"}<|call|>', healthy(**WANTS_ROME))
    assert played.faults == ["invalid_arguments"]


@pytest.mark.parametrize("size", [1, 6, 250])
def test_white_space_in_a_streaming_call_reaches_neither_the_client_nor_the_prompt(size):
    value = {"city": "a b c " * 40, "n": 1}
    text = json.dumps(value, separators=(",", ":"))
    first = [*model.encode(header() + text[:-2]), *model.encode(SPACE) * 110, *model.encode("1}<|call|>")]
    played = play(first, healthy(call={"name": "get_weather", "arguments": value}), sizes=[size], stream=True)
    assert played.calls == [("get_weather", text)] and "\t" not in "".join(played.sent_text() + played.engine.prefixes)


@pytest.mark.parametrize("stream", [False, True])
def test_white_space_between_the_tokens_of_a_json_answer_is_a_loop(stream):
    played = play(f'{FINAL}{{"city":{SPACE * 400}', healthy(answer=ROME), stream=stream, response_format=json_schema())
    assert (json.loads(played.result.content), played.faults) == ({"city": "Rome"}, ["token_loop"])


@pytest.mark.parametrize("size", [1, 6])
def test_the_text_of_an_answer_or_a_string_is_never_a_loop(size):
    text, spaces, way = f"a{SPACE * 400}b", model.encode(" ") * 600, {"sizes": [size], "stream": True}
    said = play(f"{THINK}{text}{NEXT}{FINAL}{text}<|return|>", **way)
    assert (said.result.reasoning, said.result.content, said.faults) == (text, text, [])
    called = play(f"<|channel|>commentary to=functions.shell<|message|>{text}<|call|>", tools=[SHELL], **way)
    assert (called.calls, called.faults) == ([("shell", text)], [])
    called = play([*model.encode(header() + '{"city":"\\"'), *spaces, *model.encode('"}<|call|>')], **way)
    assert (json.loads(called.calls[0][1]), called.faults) == ({"city": '"' + " " * 600}, [])
    tokens = [*model.encode(f'{FINAL}["'), *spaces, *model.encode('"]<|return|>')]
    assert play(tokens, response_format=json_schema({"type": "array"}), **way).faults == []


def test_a_body_with_no_message_token_may_repeat():
    arguments, text = json.dumps({"city": [0] * 300}), "Ha" + " ha" * 400
    assert play(f"{ADDRESS} json{arguments}<|call|>").calls == [("get_weather", arguments)]
    assert play(f"<|channel|>final {text}<|return|>").result.content == text
