import enum
import json
from pathlib import Path
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai_harmony import DeveloperContent, Message, Role, ToolDescription, load_harmony_encoding
from pydantic import BaseModel, Field

from trtllm_harmony_fix.harmony.tool_text import function_text

# One object of ours, as zod 4 and zod-to-json-schema (for zod 3, in two dialects) write it.
ZOD = json.loads(Path(__file__).with_name("zod_schemas.json").read_text())
STRING, NUMBER, NULL = {"type": "string"}, {"type": "number"}, {"type": "null"}


@pytest.fixture(scope="module")
def oracle():
    encoding = load_harmony_encoding("HarmonyGptOss")

    def text(description, parameters):
        content = DeveloperContent.new().with_function_tools([ToolDescription.new("f", description, parameters)])
        message = encoding.decode(encoding.render(Message.from_role_and_content(Role.DEVELOPER, content)))
        return message.partition("namespace functions {\n\n")[2].rpartition("\n\n} // namespace")[0]

    return text


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def field(schema, **definitions):
    text = function_text("f", "", holding(x=schema) | {"$defs": definitions})
    return text.removeprefix("type f = (_: {\n").removesuffix("\n}) => any;")


LINE = st.text('ab "\\/é😀', max_size=4)
NAME = st.sampled_from(["a", "b_1", "$c", "é", "type", "items", "properties", "description", "default", "oneOf"])
FLOAT = st.sampled_from([0.5, 1.0, -0.0, 1e-4, 1.5e-5, -1e-5, 1e-7, 1e15, 1e16, -2.5e21])
VALUE = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 2**63) | FLOAT | LINE | st.just("1e-07"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(LINE, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def plain_schemas(draw, place="root", depth=0):
    """Schemas of which openai-harmony loses nothing."""

    def maybe(**options):
        return draw(st.fixed_dictionaries({}, optional=options))

    kinds = ["string", "number", "boolean", "any", "list"] * (place != "root")
    kinds += ["enum", "types"] * (place in ("property", "variant"))
    kinds += (["object", "object", "array"] + ["oneOf"] * (place != "item")) * (depth < 3)
    kind = draw(st.sampled_from(kinds))
    schema = {"any": {}, "list": {"type": "array"}}.get(kind, {"type": kind})
    if kind == "enum":
        schema = {"type": "string", "enum": draw(st.lists(st.text("ab é", max_size=2), min_size=1, max_size=3))}
    elif kind == "types":
        names = st.sampled_from(["string", "number", "null", "object", "array"])
        schema = {"type": draw(st.lists(names, min_size=1, max_size=3, unique=True))}
    elif kind == "array":
        schema["items"] = draw(plain_schemas("item", depth + 1))
    elif kind == "oneOf":
        schema = {"oneOf": draw(st.lists(plain_schemas("variant", depth + 1), min_size=1, max_size=3))}
        if place == "root":
            schema["oneOf"].append(STRING)  # a comment on the last would swallow `) => any;`
    elif kind == "object":
        schema["properties"] = draw(st.dictionaries(NAME, plain_schemas("property", depth + 1), max_size=3))
        schema["required"] = [name for name in schema["properties"] if draw(st.booleans())]
        schema |= maybe(description=LINE, additionalProperties=st.booleans(), **{"$schema": st.just("x")})
    schema |= maybe(title=LINE)
    if place in ("property", "variant"):
        first = schema.get("oneOf", [{}])[0]
        if place == "variant" or "description" not in first or first.get("type") == "object":
            schema |= maybe(description=LINE)
        if kind != "oneOf" and "null" not in json.dumps(schema):  # it looks for the word, not the type
            schema |= maybe(nullable=st.booleans())
        schema |= maybe(default=VALUE)
    if place == "property":
        schema |= maybe(examples=st.lists(LINE, max_size=2))
    return schema


@settings(max_examples=settings().max_examples // 2)
@given(description=st.text("a \r\n\u2028", max_size=6), parameters=st.none() | st.just({}) | plain_schemas())
def test_what_openai_harmony_prints_whole_is_printed_the_same(oracle, description, parameters):
    assert function_text("f", description, parameters) == oracle(description, parameters)


@given(schema=plain_schemas("property", 1))
def test_a_reference_is_printed_as_its_target_would_be(oracle, schema):
    for use in (ref("T"), {"allOf": [ref("T")]}):
        assert function_text("f", "", holding(x=use) | {"$defs": {"T": schema}}) == oracle("", holding(x=schema))


@pytest.mark.parametrize("default", ['a"b', "a\\b"])
@pytest.mark.parametrize("variant", [STRING, STRING | {"enum": ["a"]}])
def test_a_default_in_a_union_is_escaped_only_where_openai_harmony_escapes_it(oracle, variant, default):
    union = {"oneOf": [variant | {"default": default}, NUMBER]}
    for schema in (union, holding(x=union), holding(x={"oneOf": [union, STRING]})):
        assert function_text("f", "", schema) == oracle("", schema)


def test_deep_plain_objects_are_printed_the_same(oracle):
    schema = STRING
    for _ in range(55):
        schema = holding(a=schema)
    assert function_text("f", "", schema) == oracle("", schema)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "integer", "minimum": 0, "default": 3}, "x: number, // integer, minimum: 0, default: 3"),
        ({"type": ["integer", "null"]}, "x: number | null, // integer"),
        (STRING | {"pattern": "^\\d*/$", "format": "uri"}, "x: string, // pattern: ^\\d*/$, format: uri"),
        (NULL, "x: null,"),
        (True, "x: any,"),
        (False, "x: never,"),
        ({"const": {"a": 1}}, 'x: {"a":1},'),
        ({"enum": [1, True, None, 'a"b']}, 'x: 1 | true | null | "a\\"b",'),
        ({"type": ["string", "null"], "enum": ["a"]}, 'x: "a" | null,'),
        (STRING | {"enum": ["nullify"], "nullable": True}, 'x: "nullify" | null,'),
        ({"anyOf": [STRING, NUMBER, NULL]}, "x: string | number | null,"),
        ({"anyOf": [STRING | {"maxLength": 2}, NULL]}, "x: string | null, // maxLength: 2"),
        ({"anyOf": [STRING | {"description": "A\nB"}, NUMBER]}, "x:\n | string // A\n   // B\n | number\n,"),
        ({"oneOf": [STRING | {"description": "B"}], "description": "A"}, "// A\nx:\n | string // B\n,"),
        ({"oneOf": [STRING | {"description": "A"}], "description": "A"}, "// A\nx:\n | string\n,"),
        ({"oneOf": [{"const": 1, "title": "One"}], "nullable": True}, "x:\n | 1 // One\n | null\n,"),
        (STRING | {"oneOf": [{"format": "date"}]}, "x:\n | string // format: date\n,"),
        ({"type": "array", "items": STRING | {"enum": ["a", "b"]}}, 'x: ("a" | "b")[],'),
        (
            {"items": {"oneOf": [STRING, {"type": "integer"}]}},
            "x: (\n     | string\n     | number // integer\n    )[],",
        ),
        (
            {"items": STRING | {"description": "A path"}, "uniqueItems": True},
            "x: string[], // each item: (A path), uniqueItems",
        ),
        ({"prefixItems": [STRING, {"type": "integer"}]}, "x: [string, number], // item 1: (integer)"),
        ({"items": [STRING], "additionalItems": NUMBER}, "x: [string, ...number[]],"),
        ({"type": "object", "additionalProperties": NUMBER}, "x: {\n    [key: string]: number,\n    },"),
        ({"type": "object", "additionalProperties": True}, "x: {\n    [key: string]: any,\n    },"),
        ({"patternProperties": {"^a": NUMBER}}, 'x: {\n    [key: string matching "^a"]: number,\n    },'),
        ({"type": ["object", "null"], "properties": {"a-b": STRING}}, 'x: {\n    "a-b"?: string,\n    } | null,'),
        ({"required": ["a"]}, "x: {\n    a: any,\n    },"),
        (STRING | {"description": "A\n\nB", "default": "a\nb"}, '// A\n// \n// B\nx: string, // default: "a\\nb"'),
        (NUMBER | {"examples": [1, "a"]}, '// Examples:\n// - 1\n// - "a"\nx: number,'),
        (STRING | {"not": {"enum": ["a", "b"]}}, 'x: string, // not: "a" | "b"'),
        (
            {"allOf": [holding(a=STRING), holding(a={"minLength": 1}, b=NUMBER)]},
            "x: {\n    a: string, // minLength: 1\n    b: number,\n    },",
        ),
        ({"allOf": [STRING | {"pattern": "a"}, {"pattern": "b"}]}, "x: string, // pattern: a, also: any (pattern: b)"),
        ({"$ref": "#/nowhere"}, "// $ref: #/nowhere\nx: any,"),
        ({"$ref": "other.json#/$defs/a"}, "// $ref: other.json#/$defs/a\nx: any,"),
    ],
)
def test_what_openai_harmony_loses_is_shown(schema, text):
    assert field(schema) == text


@pytest.mark.parametrize("pointer", ["#/$defs/a~1b~0%20c/anyOf/0", "#here", "Named"])
def test_a_reference_is_followed_and_its_siblings_kept(pointer):
    target = NUMBER | {"$anchor": "here", "$id": "Named", "description": "Inner", "default": 1}
    text = field({"$ref": pointer, "description": "Outer", "default": 2}, **{"a/b~ c": {"anyOf": [target]}})
    assert text == "// Outer\n// Inner\nx: number, // default: 2"


def test_a_union_beside_properties_hides_neither():
    text = function_text("f", "", {"properties": {"a": STRING}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]})
    assert (
        text
        == "// Arguments: anyOf: {\n// a: any,\n// } | {\n// b: any,\n// }\ntype f = (_: {\na?: string,\n}) => any;"
    )


def test_a_recursive_type_is_cut_where_it_repeats_and_named():
    schema = ref("Node") | {"$defs": {"Node": holding(children={"items": ref("Node")})}}
    assert function_text("f", "Walks.", schema) == (
        "// Walks.\n// type Node = {\n// children: Node[],\n// };\ntype f = (_: {\nchildren: Node[],\n}) => any;"
    )
    assert function_text("f", "", holding(next={"$ref": "#"})).endswith("(_: {\nnext: Arguments,\n}) => any;")


def test_a_pydantic_model_is_shown_whole():
    class Size(enum.IntEnum):
        SMALL = 1
        LARGE = 2

    class Cat(BaseModel):
        kind: Literal["cat"]
        lives: int = Field(9, le=9)

    class Dog(BaseModel):
        kind: Literal["dog"]
        size: Size | None = None

    class Home(BaseModel):
        pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
        rooms: dict[str, tuple[float, float]]

    text = function_text("f", "", Home.model_json_schema())
    for part in (
        'kind: "cat",',
        "integer, maximum: 9, default: 9",
        "size?: 1 | 2 | null,",
        "[key: string]: [number, number]",
    ):
        assert part in text
    assert text.count("any") == 1


@pytest.mark.parametrize("dialect", ZOD)
def test_a_zod_object_is_shown_whole(dialect):
    text = function_text("f", "", ZOD[dialect])
    for part in ('"business" | null', '("bag" | "meal")[]', "[number, number]", 'kind: "cash"', "multipleOf: 0.01"):
        assert part in text
    assert text.count("city: string, // minLength: 1") == 2 and text.count("any") == 1


LINKS = {
    "alias": lambda to: to,
    "chain": lambda to: holding(a=to),
    "laughs": lambda to: holding(a=to, b=to, c=to),
    "allOf": lambda to: {"allOf": [to, to, to]},
    "anyOf": lambda to: {"anyOf": [to, {"items": to}]},
    "not": lambda to: {"not": to, "if": to},
}


@pytest.mark.parametrize("length", [10, 1500])
@pytest.mark.parametrize("link", LINKS)
def test_references_that_multiply_or_run_on_stay_small_and_hide_nothing(link, length):
    definitions = {f"T{n}": LINKS[link](ref(f"T{n + 1}")) for n in range(length)} | {f"T{length}": {"const": "end"}}
    schema = holding(x=ref("T0")) | {"$defs": definitions}
    text = function_text("f", "", schema)
    assert '"end"' in text and len(text) < 3 * len(json.dumps(schema)) + 10_000


@pytest.mark.parametrize("keyword", ["items", "not", "additionalProperties", "allOf", "anyOf", "oneOf", "prefixItems"])
def test_nesting_deeper_than_the_stack_hides_nothing(keyword):
    schema = {"const": "end"}
    for _ in range(3000):
        schema = {keyword: [schema] if keyword.endswith(("Of", "Items")) else schema}
    assert '"end"' in field(ref("T"), T=schema)
    assert "too large" in field({"const": schema}) or '"end"' in field({"const": schema})


KEYWORDS = (
    "type properties required items prefixItems additionalItems additionalProperties patternProperties enum const"
)
KEYWORDS += " anyOf oneOf allOf not $ref $defs $id title description default examples nullable minimum dependencies"
WORDS = st.sampled_from(["object", "array", "null", "integer", "#", "#/$defs", "#/allOf/0", "#/not", "#/²", "a\nb", ""])
JUNK = st.recursive(
    st.none() | st.booleans() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner, max_size=5),
    max_leaves=25,
)


@given(JUNK)
def test_any_json_value_is_printed(parameters):
    assert function_text("f", "", parameters).endswith(") => any;")
