"""Calls whose arguments stream. Seeded by the profile in conftest.py."""

import itertools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpu_rig import model
from support.harmony import NEXT, ROME, SAY, THINK, THOUGHT, header, tool
from support.turns import healthy, play
from trtllm_harmony_fix.harmony import json_text
from trtllm_harmony_fix.harmony.argument_stream import TRAIL
from trtllm_harmony_fix.harmony.events import CallStart, Kind, Text
from trtllm_harmony_fix.harmony.json_prefix import JsonPrefix
from trtllm_harmony_fix.harmony.tokens import MARKERS
from trtllm_harmony_fix.harmony.tools import Call

VALUE = {"city": 'Line "one" 🦩 é!\n' * 12, "rows": [{"n": n * -1.5e-7, "ok": True, "x": None} for n in range(8)]}
LONG = json.dumps(VALUE, ensure_ascii=False, separators=(",", ":"))
LONG_CALL = f"{THOUGHT}{header()}{LONG}<|call|>"
WRITER = healthy(reasoning="Need the weather.", call={"name": "get_weather", "arguments": VALUE})
TOKENS = model.encode(LONG_CALL)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
)


def as_a_client_sees_it(events):
    """The calls that it could run, and the unfinished one. No prefix of any may parse."""
    calls, name, pieces = [], None, ""
    for event in events:
        if isinstance(event, CallStart):
            assert name is None
            name = event.name
        elif isinstance(event, Call):
            assert name in (None, event.name) and event.arguments.startswith(pieces)
            calls, name, pieces = [*calls, (event.name, event.arguments)], None, ""
        elif event.kind is Kind.CALL:
            pieces += event.text
            assert name and not json_text.is_json(pieces) and JsonPrefix().extend(pieces)
        else:
            assert name is None
    return calls, pieces


def streams(played):
    return any(isinstance(event, CallStart) for event in played.sent)


@given(st.dictionaries(st.text(max_size=3), values), st.data())
def test_the_scanner_agrees_with_pythons_json(value, data):
    text = json.dumps(value, indent=data.draw(st.none() | st.just(1)), ensure_ascii=data.draw(st.booleans()))
    scanner = JsonPrefix()
    assert all(scanner.extend(character) and scanner.is_open for character in text[:-1]) and scanner.extend("}")
    at = data.draw(st.integers(0, len(text)))
    edit = data.draw(st.text('{}[]",:\\ \n0123456789.eE+-utfné', max_size=2))
    spoilt, scanner = text[:at] + edit + text[at + data.draw(st.integers(0, 2)) :], JsonPrefix()
    is_whole = scanner.extend(spoilt) and not scanner.is_open and bool(spoilt.strip())
    assert is_whole == (json_text.arguments_in(spoilt) is not None)


@st.composite
def damaged(draw):
    tokens, at = list(TOKENS), draw(st.integers(0, len(TOKENS) - 1))
    token = st.sampled_from([*MARKERS, 0, 200013, *model.encode('" } ] { , \\ \n')]) | st.integers(0, 199_997)
    tokens[at : at + draw(st.integers(0, 1))] = draw(st.lists(token, max_size=1) | st.just([0] * 40))
    return tokens


@given(damaged(), st.lists(st.integers(1, 9), min_size=1, max_size=4), st.sampled_from([0, 5, 64]))
def test_for_any_batching_and_one_damaged_token_the_pieces_join_to_the_whole_reply(tokens, sizes, hold):
    settings = {"hold_arguments": hold}
    streamed = play(tokens, WRITER, sizes=sizes, stream=True, settings=settings)
    whole = play(tokens, WRITER, sizes=[10**6], settings=settings)
    calls, unfinished = as_a_client_sees_it(streamed.sent)
    assert streamed.summary() == play(tokens, WRITER, sizes=[10**6], stream=True, settings=settings).summary()
    if streamed.result:
        assert (calls, unfinished) == (whole.calls, "")
    else:
        assert not calls and streamed.error.retry_may_help


def test_a_long_call_streams_after_the_held_tokens_and_trails_the_model():
    text = json.dumps({"city": "a b c " * 50})
    tokens, played = model.encode(text), play(f"{header()}{text}<|call|>", sizes=[1], stream=True)
    assert played.sent[0] == CallStart("get_weather") and played.sent[-1] == Call("get_weather", text)
    assert played.sent[1].text == model.ENCODING.decode(tokens[: 65 - TRAIL])
    assert as_a_client_sees_it(played.sent[:-1]) == ([], model.ENCODING.decode(tokens[:-TRAIL]))
    assert (played.faults, played.engine.prefixes) == ([], [""])


def closes_what_it_is_given(value):
    """Like the real model, it makes valid JSON of a prompt that holds a wrong token, and so hides the damage."""
    writer = healthy(reasoning="Need the weather.", call={"name": "get_weather", "arguments": value})
    endings = [
        quote + "".join(rest)
        for quote in ("", '"', '":0', "0", 'n"')
        for n in range(5)
        for rest in itertools.product("]}", repeat=n)
    ]

    def later(prefix):
        body = prefix.rpartition("<|message|>")[2]
        if header() not in prefix or compact(value).startswith(body):
            return writer(prefix)
        return next((ending for ending in endings if json_text.is_json(body + ending)), "") + "<|call|>"

    return later


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


CODE = "".join(f'def step_{n}(row):\n    return row["x"] + {n}, "é"\n' for n in range(12))
SWEPT = {
    "file": {"path": "steps.py", "text": CODE, "mode": 420},
    "edits": {"edits": [{"old": f"value {n} = 1", "new": f"value {n} = 2", "all": False} for n in range(12)]},
}
WRONG = [
    model.encode(text)[0] for text in ('"', "\\", '",', '","', '"}', "]", "}", "\n", ":", "<|call|>", "<|return|>")
]


def sweep(value, wrong_tokens, seed=0):
    """Puts one wrong token at each place. One that leaves valid JSON cannot be seen, and is left out."""
    chance, start, body = random.Random(seed), model.encode(THOUGHT + header()), model.encode(compact(value))
    later = closes_what_it_is_given(value)
    for place in range(len(body)):
        spoilt = [*body[:place], chance.choice(wrong_tokens), *body[place + chance.randint(0, 1) :]]
        if json_text.arguments_in(model.ENCODING.decode(spoilt)) is None:
            first, sizes = [*start, *spoilt, *model.encode("<|call|>")], [chance.randint(1, 6)]
            yield play(first, later, sizes=sizes), play(first, later, sizes=sizes, stream=True)


@pytest.mark.parametrize("wrong_tokens", [WRONG[:1], WRONG[1:2], WRONG], ids=["quote", "backslash", "any"])
@pytest.mark.parametrize("value", SWEPT.values(), ids=SWEPT)
def test_one_wrong_token_at_each_place_never_changes_the_call(value, wrong_tokens):
    meant, (whole, streamed) = [("get_weather", compact(value))], zip(*sweep(value, wrong_tokens), strict=True)
    assert len(whole) > 100 and all(played.calls == meant for played in whole)
    right = [played for played in streamed if not played.error]
    assert all(as_a_client_sees_it(played.sent) == (meant, "") for played in right)
    assert len(right) >= 0.98 * len(streamed)


@pytest.mark.parametrize(
    ("good", "bad"), [(",20,", ',"20,'), ("line 5", 'line","5'), ("],[60", '],"[60')], ids=["data", "key", "rows"]
)
def test_a_string_that_a_stray_quote_may_have_opened_is_not_sent(good, bad):
    value = {
        "text": " ".join(f"line {n}" for n in range(50)),
        "rows": list(range(80)),
        "pairs": [[n, 0] for n in range(80)],
    }
    played = play(
        f"{header()}{compact(value).replace(good, bad, 1)}<|call|>", closes_what_it_is_given(value), stream=True
    )
    assert as_a_client_sees_it(played.sent) == ([("get_weather", compact(value))], "")


@pytest.mark.parametrize(
    ("good", "bad"), [("[20,0]", "[[20,0]"), ("[20,0]", "[20,0"), ('"x":1}', '"x":1'), ('"x":1}', '"x":1}}')]
)
def test_a_wrong_bracket_that_the_client_already_has_is_an_error_that_invites_a_retry(good, bad):
    value = {"all": {"first": {"x": 1}, "rows": [[n, 0] for n in range(60)]}, "last": 1}
    first, later = f"{header()}{compact(value).replace(good, bad)}<|call|>", closes_what_it_is_given(value)
    streamed = play(first, later, stream=True)
    assert (streamed.code, streamed.error.retry_may_help, streamed.engine.prefixes) == ("invalid_arguments", True, [""])
    assert play(first, later).calls == [("get_weather", compact(value))]


TEXT = " ".join(f"line {n}" for n in range(50))


@pytest.mark.parametrize(
    ("value", "good", "bad"),
    [
        ({"content": TEXT}, ':"', ':["'),
        ({"content": TEXT, "mode": 1}, ':"', ':["'),
        ({"content": [TEXT]}, ':["', ':"'),
        ({"content": {"at": {"n": 15}, "text": TEXT}}, "15", "1}"),
    ],
)
def test_a_resume_never_builds_on_a_wrong_bracket_around_a_long_value(value, good, bad):
    first, later = f"{header()}{compact(value).replace(good, bad)}<|call|>", closes_what_it_is_given(value)
    streamed = play(first, later, stream=True)
    assert streamed.error.retry_may_help and as_a_client_sees_it(streamed.sent)[0] == []
    assert play(first, later).calls == [("get_weather", compact(value))]


@pytest.mark.parametrize("value", [TEXT, list(range(80)), [{"a": 1, "b": TEXT}], {"text": TEXT}])
def test_a_streamed_call_that_lacks_only_its_last_brace_is_resumed(value):
    text = compact({"city": value})
    played = play(f"{header()}{text[:-1]}<|call|>", closes_what_it_is_given({"city": value}), stream=True)
    assert as_a_client_sees_it(played.sent) == ([("get_weather", text)], "")


@pytest.mark.parametrize(
    "fields",
    [{"tools": [tool(strict=True)]}, {"settings": {"hold_arguments": None}}, {"settings": {"hold_arguments": 9999}}],
)
def test_what_is_held_whole(fields):
    played = play(LONG_CALL, stream=True, **fields)
    assert played.calls == [("get_weather", LONG)] and not streams(played)


@pytest.mark.parametrize("damage", ["]", "!" * 99, "<|call|>", "<|return|>", NEXT + THINK, "<|reserved_200013|>x"])
def test_damage_in_the_middle_is_resumed_from_the_last_token_sent(damage):
    good = LONG[: LONG.index("true")]
    first = [*model.encode(f"{THOUGHT}{header()}{good}"), *model.encode(f"{damage} junk<|call|>")]
    played = play(first, WRITER, stream=True)
    kept = played.engine.prefixes[1].removeprefix(THOUGHT + header())
    assert good.startswith(kept) and len(model.encode(good)) - len(model.encode(kept)) >= TRAIL
    assert kept in itertools.accumulate(
        event.text for event in played.sent if isinstance(event, Text) and event.kind is Kind.CALL
    )
    assert header() not in play(first, WRITER).engine.prefixes[1].removesuffix(header())
    assert as_a_client_sees_it(played.sent) == ([("get_weather", LONG)], "")


def test_a_long_call_that_stays_bad_is_an_error_if_it_was_streamed_and_goes_out_as_written_if_not():
    first = LONG_CALL.replace("true", "True")

    def again(prefix):
        return first[len(prefix) :] if first.startswith(prefix) else first.removeprefix(THOUGHT)

    streamed = play(first, again, stream=True)
    assert streamed.code == "invalid_arguments" and as_a_client_sees_it(streamed.sent)[0] == []
    assert streamed.error.retry_may_help and len(streamed.engine.prefixes) == 2
    assert play(first, again).calls == [("get_weather", LONG.replace("true", "True"))]


def test_no_cut_completes_a_long_call():
    for limit in range(len(TOKENS) - 70, len(TOKENS)):
        played = play(LONG_CALL, stream=True, max_tokens=limit)
        calls, unfinished = as_a_client_sees_it(played.sent)
        assert (played.result.finish_reason, calls, played.calls) == ("length", [], []) and len(unfinished) > 100


@pytest.mark.parametrize("is_strict", [False, True])
def test_earlier_calls_go_first_and_later_text_waits_for_none(is_strict):
    first = f"{header('get_tides')}{ROME}{NEXT}{header()}{LONG}{NEXT}{SAY}And.{NEXT}{header()}{LONG}<|call|>"
    played = play(first, stream=True, tools=[tool(), tool("get_tides", strict=is_strict)])
    assert as_a_client_sees_it(played.sent) == ([("get_tides", ROME), *[("get_weather", LONG)] * 2], "")


def test_a_bad_strict_call_is_never_sent_for_the_sake_of_a_long_one():
    first = f'{header("get_tides")}{{"city":7}}{NEXT}{header()}{LONG}<|call|>'
    played = play(first, stream=True, tools=[tool(), tool("get_tides", strict=True)])
    assert (played.code, played.sent) == ("arguments_break_schema", [])


def test_a_loop_after_a_long_call_neither_repeats_nor_loses_it():
    played = play(LONG_CALL.replace("<|call|>", "<|end|>" + "!" * 99), WRITER, stream=True)
    assert as_a_client_sees_it(played.sent) == ([("get_weather", LONG)], "")


def test_a_call_that_was_mended_does_not_also_go_out_broken():
    mended = f"{header()}{ROME}{NEXT}{THINK}{'!' * 99}"
    played = play(f'{header()}{{"city":Rome}}<|call|>', lambda prefix: mended if "Rome" not in prefix else model.LOOP)
    assert (played.code, played.calls) == ("invalid_arguments", [])
