"""Several wrong tokens at once. Seeded by the profile in conftest.py; the examples are what searching has found."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpu_rig import model
from support.harmony import FINAL, NEXT, SAY, THINK, THOUGHT, header, tool
from support.mutations import MEANT, SPOILT_TOOLS, spoil, what_is_wrong
from support.turns import healthy, play

TABLE = '{"table":"tmp"}'
DROP = [("drop_rows", TABLE)]
DROPS = healthy(reasoning="Need the weather.", call={"name": "drop_rows", "arguments": {"table": "tmp"}})
ADDRESS = "<|channel|>commentary to=functions.drop_rows"
RECIPIENT_FIRST = " to=functions.drop_rows<|channel|>commentary <|constrain|>json<|message|>"


def read(output, later=None, **fields):
    return play(output, later, resumes=2 if later else 0, **{"tools": SPOILT_TOOLS} | fields)


@given(st.sampled_from(MEANT), st.integers(2, 3), st.integers(0, 2**32), st.integers(1, 9))
def test_no_call_is_invented_and_no_header_is_shown(meant, count, seed, size):
    tokens = spoil(meant, count, random.Random(seed))
    whole, streamed = (read(tokens, healthy(**meant.script), sizes=[size], stream=way) for way in (False, True))
    calls = [(name, json.loads(arguments)) for name, arguments in whole.calls]
    assert whole.summary() == streamed.summary()
    assert not what_is_wrong(tokens, meant, calls, whole.result.content), model.ENCODING.decode(tokens)


@pytest.mark.parametrize(
    "stray", ["<|end|>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>\n", "<|end|><|end|>"]
)
@pytest.mark.parametrize("form", ["<|message|>{}", "{}"])
def test_a_stray_token_before_the_arguments_leaves_one_call(form, stray):
    played = read(f"{THOUGHT}{ADDRESS} <|constrain|>json{form.format(stray)}{TABLE}<|call|>")
    assert [(name, text.strip()) for name, text in played.calls] == DROP


@pytest.mark.parametrize("thought", ["", THOUGHT])
@pytest.mark.parametrize(
    "sound", [header("drop_rows"), RECIPIENT_FIRST, ADDRESS.replace("commentary", "analysis") + " code<|message|>"]
)
def test_a_header_that_a_stray_message_token_cuts_anywhere_gives_the_call_alone(thought, sound):
    tokens = model.encode(sound)
    for cut in range(len(tokens)):
        spoilt = [*model.encode(thought), *tokens[:cut], *model.encode("<|message|>"), *tokens[cut:]]
        played = read([*spoilt, *model.encode(f"{TABLE}<|call|>")])
        assert (played.calls, played.result.content) == (DROP, ""), cut
        assert played.result.reasoning == ("Need the weather." if thought else "")


@pytest.mark.parametrize(
    "cut",
    [
        "<|channel|><|message|>final<|message|>",
        "<|channel|><|message|>final",
        "<|message|>final",
        f"{FINAL} <|constrain|>json<|message|>",
        "<|channel|>final <|constrain|><|message|>json<|message|>",
        "<|channel|>finalfinal",
        "<|channel|>{}final<|channel|>",
        " thefinal",
    ],
)
def test_no_part_of_an_answers_header_is_content(cut):
    assert read(f"{THOUGHT}{cut}It is sunny.<|return|>").result.content == "It is sunny."


@pytest.mark.parametrize("ending", ["<|call|>", "<|return|>", "<|end|>"])
@pytest.mark.parametrize(
    "junk", ["<|channel|>ary", "<|channel|>commentary ?? the", "<|channel|>{}ary", "ary", "{}<|channel|>"]
)
def test_junk_before_a_recipient_does_not_hide_it(junk, ending):
    played = read(f"{junk} to=functions.drop_rows{TABLE}{ending}")
    assert (played.calls, played.result.content) == (DROP, "")


@pytest.mark.parametrize("channel", ["", "<|channel|>analysis "])
def test_prose_that_mentions_a_recipient_is_no_call(channel):
    prose = f"So I could then send to=functions.drop_rows {TABLE}, but I will not."
    played = read(f"{channel}{prose}{NEXT}{FINAL}No.<|return|>")
    assert (played.calls, played.result.reasoning, played.result.content) == ([], prose, "No.")


@pytest.mark.parametrize(
    "output",
    [
        f"{{}}{ADDRESS} <|constrain|>json<|return|>",
        f"{header('drop_rows')}<|end|>",
        f"{header('drop_rows')}<|return|>",
        f"{header('drop_rows')}<|end|><|call|>",
        f"{header('drop_rows')}{NEXT}{FINAL}Done.<|return|>",
        f"{ADDRESS}<|call|>",
        "<|channel|>commentary to=functions.drop<|call|>",
        f"<|channel|>commentary to=functions.drop<|end|>{TABLE}<|call|>",
        f"{ADDRESS} {{}}<|end|>json<|message|>{TABLE}<|call|>",
        f"{ADDRESS} json{TABLE}<|message|><|call|>",
        f'{ADDRESS} json{{"where":<|message|>{{"id":1}}}}<|call|>',
        f"{SAY}to=functions.drop_rows{TABLE}<|return|>",
        f"<|channel|>commentary=functions=_rows <|constrain|>json<|message|>{TABLE}<|return|>",
        f"{SAY}One moment.<|endoftext|>",
        "<|channel|>comment!<|return|>",
        "<|channel|>{}ary to=<|return|>",
        "<|channel|>commentary blah<|return|>",
        "{comment<|return|>",
        f"<|channel|>commentary to<|start|>functions.drop_rows <|constrain|><|start|><|message|>{TABLE}",
        f"<|channel|>commentary to<|message|>=functions<|end|>_rows <|constrain|>json<|message|>{TABLE}",
        f"{SAY}={{functions.drop_rows <|constrain|>json<|message|>{TABLE}<|call|>",
        f"{SAY}={{functions.drop_rows <|constrain|>json<|message|>{TABLE}<|return|>",
    ],
)
def test_what_has_no_one_reading_is_resumed(output):
    assert read(THOUGHT + output).error
    played = read(THOUGHT + output, DROPS)
    assert played.calls == DROP and played.result.content in ("", "One moment.")


@pytest.mark.parametrize("tail", ["<|start|><|call|>", "<|channel|><|call|>", "<|end|>}<|call|>"])
def test_a_stray_token_before_the_stop_token_does_not_make_a_second_call(tail):
    assert read(f"{header('drop_rows')}{TABLE}{tail}", DROPS).calls == DROP


def test_a_call_token_in_place_of_an_end_token_forces_no_call():
    played = read(
        f"{THINK}Just answer.<|call|>", healthy(answer="Hi.", call_if_forced={"name": "drop", "arguments": {}})
    )
    assert (played.calls, played.result.content) == ([], "Hi.")


def test_bad_json_that_the_model_did_not_finish_never_goes_out():
    unfinished = f'{header()}{{"city":"Ro{NEXT}{FINAL}Hi.<|return|>'
    assert play(unfinished, lambda _: unfinished, tools=[tool()]).code == "invalid_arguments"


@pytest.mark.parametrize("junk", ["..??", "end…>", "… … … … … ???", "zzz qq.", "42", "to"])
def test_junk_in_a_commentary_header_is_not_content(junk):
    played = read(f"{THOUGHT}<|channel|>commentary {junk}{NEXT}{header('drop_rows')}{TABLE}<|call|>")
    assert (played.calls, played.result.content) == (DROP, "")


@pytest.mark.parametrize("remark", ["One moment.", "let me look that up", "请稍等。"])
def test_a_remark_that_lost_its_message_token_is_content(remark):
    played = read(f"{THOUGHT}<|channel|>commentary {remark}{NEXT}{header('drop_rows')}{TABLE}<|call|>")
    assert (played.calls, played.result.content) == (DROP, remark)


def test_json_before_a_sound_header_is_junk():
    assert read(f'{{"a":1}}{header("drop_rows")}{TABLE}<|call|>').calls == DROP
