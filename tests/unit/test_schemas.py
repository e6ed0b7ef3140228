import asyncio
import contextlib
import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from trtllm_harmony_fix.turn import schemas
from trtllm_harmony_fix.turn.schemas import CannotJudge, SchemaChecker

ZOD = json.loads(Path(__file__).with_name("zod_schemas.json").read_text())
SLOW = {"type": "string", "pattern": "^(a|a)+$"}
ENDLESS = json.dumps("a" * 60 + "b")
DRAFT7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DRAFT2019 = {"$schema": "https://json-schema.org/draft/2019-09/schema"}
LETTERS = {"patternProperties": {r"^\p{L}+$": {"type": "number"}}}
UNREADABLE = {"pattern": "("}
WEB = {
    "$defs": {f"n{n}": {"allOf": [{"$ref": f"#/$defs/n{n + 1}"}] * 2} for n in range(40)} | {"n40": {}},
    "$ref": "#/$defs/n0",
}


@pytest.fixture(scope="module")
def checker():
    checker = SchemaChecker()
    yield checker
    checker.close()


def defect(checker, schema):
    return asyncio.run(checker.defects([schema]))[0]


def violation(checker, schema, text):
    return asyncio.run(checker.violation(schema, text))


@pytest.fixture
def started(monkeypatch):
    """The processes started during a test."""
    children, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1])
    return children


def test_a_reference_to_a_url_or_file_is_refused_and_never_opened(checker, tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in (f"http://127.0.0.1:{listener.getsockname()[1]}/s", (tmp_path / "schema.json").as_uri(), "#/no"):
            schema = {"properties": {"a": {"$ref": target}}}
            assert "does not point inside" in defect(checker, schema)
            with pytest.raises(CannotJudge):
                violation(checker, schema, '{"a":1}')
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    "schema",
    [
        {"$defs": {"n": {"items": {"$ref": "#/$defs/n"}}}, "$ref": "#/$defs/n"},
        {"definitions": {"n": {}}, "items": {"$ref": "#/definitions/n"}},
        {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"type": "array"}]},
        {"properties": {"$ref": {"type": "string", "pattern": r"\p{L}+"}}},
        {"description": None, "required": [], "enum": [{"$ref": "x"}], "default": {"$ref": "#/no"}},
    ],
)
def test_schemas_that_agents_send_are_usable(checker, schema):
    assert defect(checker, schema) is None
    assert violation(checker, schema, '{"$ref":"x"}') is None


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        ({"properties": {"a": {"type": "text"}}}, "$.properties.a.type"),
        ({"anyOf": [{}, {"minLength": -1}]}, "$.anyOf[1].minLength"),
        ({"definitions": {"a": "string"}}, "$.definitions.a"),
        ({"items": {"required": True}}, "$.items.required"),
        ({"multipleOf": 0}, "$.multipleOf"),
    ],
)
def test_an_invalid_schema_is_located(checker, schema, place):
    usable, first, again = asyncio.run(checker.defects([{}, schema, schema]))
    assert usable is None and first == again and first.startswith(f"At {place}: ")


@pytest.mark.parametrize(
    ("schema", "sound", "unsound"),
    [
        ({"multipleOf": 0.01}, "19.99", "19.991"),
        ({"multipleOf": 0.08}, "1e999999999", "1e-999999999"),
        ({"multipleOf": 3}, "3" * 50_000, "1e999999999"),
        ({"type": "integer"}, "1.0", "1.00000000000000000001"),
        ({"type": "integer", "minimum": 0}, "9" * 50_000, "-" + "9" * 50_000),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "type": "integer"}, "1e400", "true"),
        ({"minimum": 0.1, "maximum": 0.1, "const": 0.1}, "0.10", "0.2"),
        ({"minimum": 0, "exclusiveMinimum": True}, "0.5", "0"),
        ({"maximum": 5, "exclusiveMaximum": False}, "5", "6"),
        ({"type": "string", "enum": ["a"], "nullable": True}, "null", '"b"'),
        ({"allOf": [{"type": "object"}], "nullable": True}, "null", "1"),
        ({"type": ["string", "null"], "enum": ["a"]}, "null", '"b"'),
        ({"items": [{"type": "string"}, {"$ref": "#/items/0"}], "additionalItems": False}, '["a","b"]', '["a",1]'),
        (DRAFT7 | {"prefixItems": [{"type": "string"}], "items": False}, '["a"]', '["a","b"]'),
        ({"items": True, "additionalItems": False, "maxItems": 1}, "[1]", "[1,2]"),
        ({"definitions": {"a": {"$id": "#a", "type": "null"}}, "$ref": "#a"}, "null", "1"),
        ({"dependencies": {"a": ["b"]}}, '{"a":1,"b":1}', '{"a":1}'),
        (DRAFT7 | {"multipleOf": 0.01, "items": {"$ref": "#"}}, "[19.99]", "[19.991]"),
        ({"uniqueItems": True}, "[1,true,[0],[false],1e400,2e400]", '[{"a":1,"b":2},{"b":2,"a":1.0}]'),
        ({"uniqueItems": True}, json.dumps([{"n": n} for n in range(8000)]), json.dumps([{}] * 8000)),
        (LETTERS | {"additionalProperties": False}, '{"é":1}', '{"1":1}'),
        (LETTERS, '{"1":"x"}', '{"é":"x"}'),
        ({"anyOf": [LETTERS, {}], "unevaluatedProperties": False}, '{"é":1}', '{"é":"x"}'),
        (
            {"if": LETTERS, "then": {"properties": {"1": {}}}, "unevaluatedProperties": False},
            '{"é":1,"1":1}',
            '{"2":1}',
        ),
        ({"patternProperties": {r"^(a)\1$": {}, r"^(b)\1$": {}}, "additionalProperties": False}, '{"bb":1}', '{"b":1}'),
        (
            DRAFT2019 | {"allOf": [{"additionalProperties": {"type": "number"}}], "unevaluatedProperties": False},
            '{"a":1}',
            '{"a":"x"}',
        ),
        ({"format": "email", "maxLength": 1}, '"😀"', '"ab"'),
        ({}, "{}", "{"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_sound_value_is_accepted_and_its_neighbour_is_not(checker, schema, sound, unsound):
    assert defect(checker, schema) is None
    assert violation(checker, schema, sound) is None
    assert violation(checker, schema, unsound).startswith("At $")


def test_every_price_is_a_multiple_of_a_cent(checker):
    prices = ",".join(f"{cents // 100}.{cents % 100:02}" for cents in range(1, 10_000))
    assert violation(checker, {"items": {"multipleOf": 0.01}}, f"[{prices}]") is None


@pytest.mark.parametrize(
    ("pattern", "sound", "unsound"),
    [
        (r"^\p{Lu}[\p{L}-]+$", "É-é", "é"),
        (r"^\p{Script=Greek}$", "λ", "l"),
        (r"^(?<q>['x])a\k<q>$", "'a'", "'ax"),
        (r"^(a)?b\1$", "b", "ab"),
        (r"^\D\W$", "٣é", "3e"),
        (r"^[\w-.]+[^\d\s]$", "a-.٣", "é٣"),
        (r"^\s\S$", "\ufeff\x1c", "\x1c\ufeff"),
        (r"^a$", "a", "a\n"),
        (r"^[^].$", "\na", "a\r"),
        (r"\ba", "éa", "ba"),
        (r"^\u{1F600}\uD83D\uDE00\cJ$", "😀😀\n", "😀"),
        (r"^[[&&~~]{e}$", "&{e}", "a"),
        (r"(?<=a+)b(?!c)", "aab", "abc"),
        (r"(?i)\A(?P<x>a)[[:digit:]]\z", "A1", "Aa"),
        (r"(?s)^a.b$", "a\nb", "ab"),
    ],
)
def test_a_pattern_means_what_its_author_meant(checker, pattern, sound, unsound):
    assert violation(checker, {"pattern": pattern}, json.dumps(sound)) is None
    assert "does not match" in violation(checker, {"pattern": pattern}, json.dumps(unsound))


@pytest.mark.parametrize("dialect", ["zod3", "zod4"])
def test_a_zod_object_is_enforced(checker, dialect):
    place = {"city": "Rome", "zip": "00100"}
    trip = {"from": place, "to": place, "seats": 2, "price": 19.99, "cabin": None, "extras": ["bag"], "at": [1, 2.5]}
    trip |= {"tags": {}, "pay": {"kind": "cash"}, "ref": 1, "route": {"label": "a", "next": {"label": "b"}}}
    assert defect(checker, ZOD[dialect]) is None
    assert violation(checker, ZOD[dialect], json.dumps(trip)) is None
    assert "$.to.zip" in violation(checker, ZOD[dialect], json.dumps(trip | {"to": place | {"zip": "1"}}))


def test_the_rest_of_a_schema_holds_beside_an_unreadable_pattern(checker):
    schema = {"properties": {"a": UNREADABLE}, "required": ["b"]}
    assert defect(checker, schema) is None
    assert "'b' is a required property" in violation(checker, schema, '{"a":"x"}')


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (UNREADABLE, '"a"'),
        ({"not": UNREADABLE}, '"a"'),
        ({"oneOf": [UNREADABLE, {"pattern": "["}]}, '"a"'),
        ({"patternProperties": {"(": False}, "additionalProperties": False}, '{"a":1}'),
        ({"pattern": r"^[\ud800-\udfff]+$"}, '"😀"'),
        ({"$ref": "#"}, "1"),
        (WEB, "1"),
        ({"pattern": "(((a{999}){999}){999}){999}"}, '"a"'),
    ],
)
def test_what_cannot_be_judged_is_neither_a_defect_nor_a_violation(checker, schema, text):
    assert defect(checker, schema) is None
    with pytest.raises(CannotJudge):
        violation(checker, schema, text)
    assert violation(checker, SLOW, '"a"') is None


def test_a_schema_too_deep_to_examine_is_no_defect_and_does_the_helper_no_harm(started):
    schema = {}
    with contextlib.closing(SchemaChecker()) as checker:
        for depth in range(2000):
            schema = {"items": [schema]}
            if depth % 33 == 0:
                assert defect(checker, schema) is None
        assert started[0].poll() is None


def test_a_schema_that_never_finishes_fails_alone(checker):
    async def both():
        slow = asyncio.ensure_future(checker.violation(SLOW, ENDLESS))
        await asyncio.sleep(0)
        assert "does not match" in await checker.violation(SLOW, '"b"') and not slow.done()
        await slow

    with pytest.raises(CannotJudge):
        asyncio.run(both())


@pytest.mark.parametrize("text", ['"a"', json.dumps("a" * 500_000)], ids=["waiting for the reply", "a full pipe"])
def test_a_stopped_helper_is_killed_and_replaced(started, text):
    with contextlib.closing(SchemaChecker()) as checker:
        assert violation(checker, {}, "1") is None
        started[0].send_signal(signal.SIGSTOP)
        with pytest.raises(CannotJudge):
            violation(checker, {}, text)
        assert started[0].poll() == -signal.SIGKILL
        assert "is not of type" in violation(checker, {"type": "null"}, "1")


def test_a_schema_is_examined_once_even_if_its_first_request_goes_away(checker, monkeypatch):
    async def three_requests():
        first, *others = [asyncio.ensure_future(checker.defects([{"type": "once"}])) for _ in range(3)]
        while not asked:
            await asyncio.sleep(0)
        first.cancel()
        return await asyncio.gather(*others)

    asked, ask = [], schemas._Helper.ask
    monkeypatch.setattr(schemas._Helper, "ask", lambda *question: asked.append(question) or ask(*question))
    assert asyncio.run(three_requests()) == [[defect(checker, {"type": "once"})]] * 2
    assert "'once' is not one of" in defect(checker, {"type": "once"}) and len(asked) == 1


def test_a_schema_that_could_not_be_examined_is_examined_again(started):
    with contextlib.closing(SchemaChecker()) as checker:
        assert defect(checker, {}) is None
        started[0].send_signal(signal.SIGSTOP)
        assert defect(checker, {"type": "text"}) is None
        assert defect(checker, {"type": "text"}).startswith("At $.type: ")


def test_there_are_two_helpers_at_most_and_closing_ends_them(started):
    async def many():
        checks = [checker.violation(SLOW, text) for text in [ENDLESS, '"a"'] * 4]
        return await asyncio.gather(*checks, return_exceptions=True)

    checker = SchemaChecker()
    verdicts = asyncio.run(many())
    checker.close()
    assert all(isinstance(verdict, CannotJudge) for verdict in verdicts[::2]) and verdicts[1::2] == [None] * 4
    assert [child.poll() for child in started] == [-signal.SIGKILL] * 2
    with pytest.raises(CannotJudge):
        violation(checker, SLOW, '"a"')


SERVER = """
import asyncio, os, psutil, sys
from trtllm_harmony_fix.turn.schemas import SchemaChecker
checker = SchemaChecker()
asyncio.run(checker.violation({"pattern": "a"}, '"a"'))
if sys.argv[2] == "stopped":
    psutil.Process().children()[0].suspend()
os.kill(os.getpid(), int(sys.argv[1]))
"""


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("state", ["idle", "stopped"])
def test_a_helper_ends_with_the_server(ending, state):
    # The helper shares the server's stderr, so this returns only when both have ended.
    done = subprocess.run([sys.executable, "-c", SERVER, str(int(ending)), state], stderr=subprocess.PIPE, timeout=60)
    assert (done.returncode, done.stderr) == (-ending, b"")
