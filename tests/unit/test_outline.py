"""The outline forbids no value that its schema allows, as the real xgrammar reads it."""

import datetime
import enum
import json
import random
import sys
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, ConfigDict, Field

from support.grammars import AWKWARD, NEEDS_XGRAMMAR, NUMBER, TEXT, allows, holding, with_keys
from support.needs import needs
from trtllm_harmony_fix.turn.schema_outline import outline

pytestmark = NEEDS_XGRAMMAR
SUITE = Path(sys.prefix, "share", "schema-suite")
WORDS = [
    "",
    "a",
    "ab",
    "description",
    "default",
    "id",
    "$ref",
    "a/b",
    'q"',
    "\\",
    "\n\0\x7f",
    "é",
    "🙂",
    "\u2028",
    "\ud800",
]
SCALARS = [None, True, False, 0, -0.0, 7, -12, 1.0, 0.5, -0.1276, 1e-7, 1.5e22, 10**30, *WORDS]


def grammar(schema, **options):
    return {"type": "grammar", "grammar": outline(schema, **options)}


def named_keys_first(value, is_named):
    """The one order that an outline asks for."""
    if isinstance(value, dict):
        return {key: named_keys_first(value[key], is_named) for key in sorted(value, key=lambda key: not is_named(key))}
    return [named_keys_first(item, is_named) for item in value] if isinstance(value, list) else value


def assert_allowed(schema, value):
    plain = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace").decode()
    for text in (plain, json.dumps(value), json.dumps(value, indent="\t").replace("/", r"\/")):
        assert allows(grammar(schema), text), (schema, text)


@pytest.mark.parametrize(("schema", "value"), AWKWARD)
def test_what_xgrammar_would_forbid_is_allowed(schema, value):
    assert_allowed(schema, value)
    assert_allowed(holding(schema), {"v": value})


@pytest.mark.slow
def test_any_character_can_be_in_a_key_or_a_choice():
    for code in [*range(0x100), 0x7FF, 0x800, 0xD7FF, 0xDFFF, 0xE000, 0xFEFF, 0xFFFF, 0x10000, 0x10FFFF]:
        text = f"{chr(code)}a"
        assert_allowed(with_keys([text], **{text: {"const": text}}), {text: text})


def any_value(rng, depth=0):
    kind = rng.random() * (depth + 1)
    if kind < 0.7:
        return {key: any_value(rng, depth + 1) for key in rng.sample(WORDS, rng.randrange(5))}
    return [any_value(rng, depth + 1) for _ in range(rng.randrange(4))] if kind < 0.95 else rng.choice(SCALARS)


def any_schema(rng, value, definitions):
    """A schema that the value fits. Keys that the schema does not name move to the end of the value."""

    def within(part):
        return any_schema(rng, part, definitions)

    kind = rng.random()
    if kind < 0.1:
        options = [within(value), within(any_value(rng, 2))]
        return {"anyOf": rng.sample(options, 2)} if kind < 0.07 else {"allOf": options[:1]}
    if kind < 0.2:
        target = within(value)
        definitions[name := f"{rng.choice('aé.')}{len(definitions)}"] = target
        return {"$ref": f"#/$defs/{name}"}
    if kind < 0.3:
        return {"const": value} if kind < 0.23 else {"enum": [*rng.sample(SCALARS, 3), value]}
    if isinstance(value, dict):
        named = [key for key in value if rng.random() < 0.8]
        properties = {key: within(value[key]) for key in rng.sample(named, len(named))}
        properties |= {key: within(any_value(rng, 2)) for key in rng.sample(WORDS, 2) if key not in value}
        required = [key for key in value if rng.random() < 0.5]
        name, schema = "object", {"properties": properties, "required": rng.sample(required, len(required))}
        if unnamed := [key for key in value if key not in named]:
            rest = {"anyOf": [within(value[key]) for key in unnamed]}
            closed = {"patternProperties": {"^": True}, "additionalProperties": False}
            schema |= rng.choice([{}, {"additionalProperties": rest}, closed])
        else:
            schema["additionalProperties"] = rng.random() < 0.3
        value |= {key: value.pop(key) for key in unnamed if key not in required}
    elif isinstance(value, list):
        items = [within(item) for item in value] or [TEXT]
        name, schema = "array", rng.choice([{"items": {"anyOf": items}}, {"prefixItems": items, "items": False}])
    elif isinstance(value, str):
        name, schema = "string", {"minLength": len(value), "maxLength": 500, "format": "date"}
    elif value is None or isinstance(value, bool):
        name, schema = "null" if value is None else "boolean", {}
    else:
        name, schema = "number" if value % 1 else "integer", {"minimum": value - 1, "maximum": value + 1}
    return schema | rng.choice([{"type": name}] * 4 + [{"type": list(dict.fromkeys(["null", name]))}, {}])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_generated_schemas(seed):
    rng = random.Random(seed)
    for _ in range(50):
        value, definitions = any_value(rng), {}
        schema = any_schema(rng, value, definitions) | {"$defs": definitions}
        assert jsonschema.Draft202012Validator(schema).is_valid(value)
        assert_allowed(schema, value)


class Colour(enum.Enum):
    RED, OTHER = "red", "n/a"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    model_config = ConfigDict(extra="forbid")
    description: str | None = Field(None, min_length=1, max_length=500)
    kind: Literal["dog"]


class Listing(BaseModel):
    note: str = ""
    price: float = Field(ge=0)
    place: tuple[Annotated[float, Field(ge=-180, le=180)], str]
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = []
    colour: Colour | None = None
    scores: dict[str, float] = {}
    when: datetime.datetime
    others: list["Listing"] = []


@pytest.mark.parametrize("options", [{}, {"exclude_defaults": True}])
def test_pydantic_models(options):
    pets = [Cat(kind="cat", lives=3), Dog(kind="dog", description='A "good"\ndog'), Dog(kind="dog")]
    least = Listing(price=0.5, place=(-0.1276, "é"), when=datetime.datetime(2025, 1, 2))
    most = least.model_copy(
        update={"note": "x", "pets": pets, "colour": Colour.OTHER, "scores": {"a": -0.5}, "others": [least]}
    )
    for model in (least, most, *pets):
        assert_allowed(model.model_json_schema(), model.model_dump(mode="json", **options))


@needs(paths=[SUITE])
@pytest.mark.parametrize("draft", ["3", "4", "6", "7", "2019-09", "2020-12"])
def test_the_json_schema_test_suite(draft):
    named = {"$schema": f"http://json-schema.org/draft-0{draft}/schema#"} if len(draft) == 1 else {}
    groups = [
        group for path in sorted((SUITE / f"draft{draft}").rglob("*.json")) for group in json.loads(path.read_bytes())
    ]
    cases = [
        (named | group["schema"], test["data"])
        for group in groups
        for test in group["tests"]
        if test["valid"] and isinstance(group["schema"], dict)
    ]
    assert len(cases) > 250
    for schema, value in cases:
        text = json.dumps(schema)
        assert_allowed(schema, named_keys_first(value, lambda key, text=text: json.dumps(key) in text))


@pytest.mark.parametrize(
    ("schema", "start"),
    [
        (holding(TEXT), "junk"),
        (holding(TEXT), "{}"),
        (holding(TEXT), '{"town'),
        (holding(TEXT), '{"v":null'),
        (holding(TEXT), '{"v":"a\n'),
        (holding(TEXT, additionalProperties=False), '{"v":"a",'),
        (holding({"enum": ["red", "n/a"]}), '{"v":"blue'),
        (holding({"type": "array", "items": NUMBER}), '{"v":[1,"'),
        (holding({"$ref": "#/$defs/t"}, **{"$defs": {"t": TEXT}}), '{"v":1'),
        (holding({"oneOf": [TEXT, {"type": "null"}]}), '{"v":1'),
        (with_keys("ab", a=TEXT, b=TEXT, c=TEXT), '{"b":"x","c":"y"}'),
        ({"type": "object", "additionalProperties": NUMBER}, '{"a":"'),
    ],
)
def test_it_still_holds_types_keys_and_choices(schema, start):
    assert not allows(grammar(schema), start, then_stops=False)


def test_the_arguments_of_a_call_are_an_object_whatever_the_schema():
    for schema in ({}, TEXT, {"properties": {"v": TEXT}, "required": ["v"]}, {"anyOf": [holding(TEXT), TEXT]}):
        arguments = grammar(schema, only_objects=True)
        assert allows(arguments, '{"v":"x"}') and not allows(arguments, '"x"')


def doubling(depth):
    twice = {f"d{level}": {"anyOf": [{"$ref": f"#/$defs/d{level + 1}"}] * 2} for level in range(depth)}
    return {"$ref": "#/$defs/d0", "$defs": twice | {f"d{depth}": TEXT}}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (with_keys("", **{f"key{n}": TEXT for n in range(20_000)}), {"key19999": "x"}),
        ({"enum": [f"choice {n}" for n in range(20_000)]}, "choice 19999"),
        ({"anyOf": [holding({"const": f"c{n}"}) for n in range(1_500)]}, {"v": "c1499"}),
        (doubling(15), "x"),
        ({"anyOf": [{"$ref": "#"}, TEXT]}, "x"),
        ({"type": ["object", "null"], "required": ["v"], "properties": {"v": {"$ref": "#"}}}, {"v": {"v": None}}),
        ({"type": [{}], "required": 1, "properties": [], "enum": {}, "$ref": 1}, 1),
    ],
    ids=["keys", "choices", "options", "doubling", "endless", "recursive", "malformed"],
)
def test_any_schema_has_a_short_outline(schema, value):
    assert len(outline(schema)) < 60_000
    assert_allowed(schema, value)
