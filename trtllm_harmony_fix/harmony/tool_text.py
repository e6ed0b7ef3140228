"""Prints a function and its JSON Schema as the TypeScript that gpt-oss was trained to read.

The layout, oddities included, is openai-harmony's: a schema that it prints whole gets the same text here. What it
would lose becomes a type where TypeScript has one, and a comment where it has none.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .schema_refs import References, Schema, SchemaPath, TooLarge, Work

_NOTED_KEYWORDS = frozenset(
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength", "pattern"}
    | {"format", "contentEncoding", "contentMediaType", "minItems", "maxItems", "uniqueItems", "minContains"}
    | {"maxContains", "minProperties", "maxProperties", "dependentRequired", "deprecated", "readOnly", "writeOnly"}
    | {"example"}
)
_SUBSCHEMAS = frozenset(
    {"not", "if", "then", "else", "contains", "propertyNames", "contentSchema", "unevaluatedItems"}
    | {"unevaluatedProperties"}
)
_NOTHING_TO_SAY = (("propertyNames", {"type": "string"}), ("unevaluatedProperties", False), ("unevaluatedItems", False))
_SCHEMA_MAPS = frozenset({"dependentSchemas", "dependencies"})
_OBJECT_KEYWORDS = frozenset({"properties", "required", "additionalProperties", "patternProperties"})
_ARRAY_KEYWORDS = frozenset({"items", "prefixItems"})
_SHAPE_KEYWORDS = frozenset({"properties", "patternProperties", "enum", "const"}) | _ARRAY_KEYWORDS
_UNIONS = ("oneOf", "anyOf")
_SCALARS = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean", "null": "null"}
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_LONGER_THAN_ANY_CONTEXT = 2 << 20  # characters
_STRING_OR_EXPONENT = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|(\d)\.?(\d*)e([+-]\d+)')


class _PrintedType(NamedTuple):
    members: list[str]  # the alternatives of a union, or the one type
    notes: list[str]  # constraints that TypeScript cannot express, to be printed as comments
    stacked: bool = False  # each member has a line of its own, which may end in a comment

    def text(self, indent: str) -> str:
        return (
            "".join(f"\n{indent} | {member}" for member in self.members) if self.stacked else " | ".join(self.members)
        )

    def text_ending_in_code(self, indent: str) -> str:
        """The text, with a new line after it if it ends in a comment, so that code can follow."""
        in_comment = self.stacked and " // " in self.members[-1].rpartition("\n")[2]
        return self.text(indent) + (f"\n{indent}" if in_comment else "")


def function_text(name: str, description: str, parameters: Mapping[str, Any] | None, work: Work | None = None) -> str:
    """Print one function as it appears in `namespace functions`. Raises TooMuchWork if `work` passes its limit."""
    work = work or Work(most=float("inf"))
    comments = [description.replace("\r\n", "\n").removesuffix("\n")] if description else []
    arguments = ""
    if parameters is not None:
        root = dict(parameters) if isinstance(parameters, Mapping) else parameters
        for hops in (16, 1, 0):  # references are written out in place as far as the size allows
            with contextlib.suppress(TooLarge):
                printed, remarks = _TypePrinter(References(root, hops, work), work).arguments(root)
                break
        arguments = f"_: {printed}"
        comments += remarks
    return "".join(_comment(text, "", work) for text in comments) + f"type {name} = ({arguments}) => any;"


class _TypePrinter:
    def __init__(self, references: References, work: Work) -> None:
        self._references, self._work = references, work

    def arguments(self, root: Any) -> tuple[str, list[str]]:
        """The type of the arguments, and the comments to put above the function."""
        printed = self._type_with_description(*self._references.flatten(root, SchemaPath()), "")
        remarks = [f"Arguments: {', '.join(printed.notes)}"] if printed.notes else []
        # Named types go in comments, because the model takes every type in the namespace for a function.
        for name, schema, path in self._references.definitions():
            named = self._type_with_description(schema, path, "")
            remarks.append(f"type {name} = {named.text_ending_in_code('')};{self._trailing(named.notes, '')}")
        return printed.text_ending_in_code(""), remarks

    def _child(self, schema: Any, path: SchemaPath, indent: str) -> _PrintedType:
        return self._type_with_description(*self._references.flatten(schema, path), indent)

    def _type_with_description(self, schema: Schema, path: SchemaPath, indent: str) -> _PrintedType:
        """Print a type that is not a property's, with its description, default and examples among its notes."""
        printed = self._type(schema, path, indent)
        if (description := _description(schema)) and not _describes_itself(schema):
            printed.notes.insert(0, description)
        printed.notes.extend(f"{key}: {_json(schema[key])}" for key in ("examples", "default") if key in schema)
        return printed

    def _type(self, schema: Schema, path: SchemaPath, indent: str) -> _PrintedType:
        union = _union_keyword(schema)
        if union:
            printed = self._union(schema, union, path, indent, is_property=False)
        else:
            printed = self._shape(schema, path, indent)
        return self._with_notes(printed, schema, union, path)

    def _with_notes(self, printed: _PrintedType, schema: Schema, union: str | None, path: SchemaPath) -> _PrintedType:
        """Adds a note for each keyword that the type itself does not express."""
        notes = printed.notes
        for key, value in schema.items():
            if key in _NOTED_KEYWORDS and value is not False and value is not None:
                notes.append(key if value is True else f"{key}: {_bare(value)}")
            elif key in _SUBSCHEMAS and (key, value) not in _NOTHING_TO_SAY:
                notes.append(f"{key}: {self._for_comment(value, path)}")
            elif key in _SCHEMA_MAPS and isinstance(value, dict):
                self._work.add(members=5 * len(value))
                for name, needs in value.items():
                    also = _json(needs) if isinstance(needs, list) else self._for_comment(needs, path)
                    notes.append(f"{_json(name)} requires: {also}")
            elif key in _UNIONS and key != union and _list(value):
                notes.append(f"{key}: {' | '.join(self._for_comment(variant, path) for variant in value)}")
            elif key == "allOf":
                notes.extend(f"also: {self._for_comment(part, path)}" for part in value)
            elif key == "$ref" and printed.members != [value]:
                notes.append(f"also: {value}")
        if schema.get("nullable") is True and "null" not in printed.members:
            printed.members.append("null")
        if notes or len(printed.members) > 1 or printed.members[0] not in _SCALARS:
            self._work.add(sum(map(len, printed.members + notes)), members=len(printed.members) + len(notes))
        return printed

    def _comment(self, text: str, indent: str) -> str:
        return _comment(text, indent, self._work)

    def _trailing(self, notes: list[str], indent: str) -> str:
        return " " + self._comment(", ".join(notes), indent)[len(indent) : -1] if notes else ""

    def _for_comment(self, schema: Any, path: SchemaPath) -> str:
        """A subschema, printed for use within a comment."""
        printed = self._child(schema, path.deeper(), "")
        return printed.text_ending_in_code("") + (f" ({', '.join(printed.notes)})" if printed.notes else "")

    def _shape(self, schema: Schema, path: SchemaPath, indent: str) -> _PrintedType:
        """The type of a schema that is not a union."""
        if "const" in schema:
            return _PrintedType([_json(schema["const"])], [])
        kinds = _kinds(schema)
        if values := _list(schema.get("enum")):
            self._work.add(members=2 * len(values))
            if "null" in kinds and None not in values:
                values = [*values, None]
            return _PrintedType([_json(value) for value in values], [])
        if "$ref" in schema and _SHAPE_KEYWORDS.isdisjoint(schema):
            return _PrintedType([schema["$ref"]], [])
        members: list[str] = []
        notes: list[str] = []
        is_list = isinstance(schema.get("type"), list)
        for kind in kinds:
            if kind == "object" and not (is_list and _OBJECT_KEYWORDS.isdisjoint(schema)):
                members.append(self._object(schema, path.deeper(), indent))
            elif kind == "array" and not (is_list and _ARRAY_KEYWORDS.isdisjoint(schema)):
                members.append(self._array(schema, path.deeper(), indent, notes))
            elif kind in _SCALARS or kind in ("object", "array"):
                members.append(_SCALARS.get(kind, kind))
            else:
                members.append("any")
                notes.append(f"type: {kind}")
        if "integer" in kinds and "number" not in kinds:
            notes.append("integer")
        return _PrintedType(members or ["any"], notes)

    def _array(self, schema: Schema, path: SchemaPath, indent: str, notes: list[str]) -> str:
        def element(item: Any, label: str, *, enclose: bool) -> str:
            printed = self._child(item, path, indent)
            if printed.notes:
                notes.append(f"{label}: ({', '.join(printed.notes)})")
            text = printed.text_ending_in_code(indent)
            return f"({text})" if enclose and (printed.stacked or len(printed.members) > 1) else text

        first, rest = _list(schema.get("prefixItems")), schema.get("items")
        if isinstance(rest, list):
            first, rest = rest, schema.get("additionalItems")
        if not first:
            return "Array<any>" if rest is None else element(rest, "each item", enclose=True) + "[]"
        parts = [element(item, f"item {index}", enclose=False) for index, item in enumerate(first)]
        if rest is not None and rest is not False:
            parts.append(f"...{element(rest, 'each further item', enclose=True)}[]")
        return f"[{', '.join(parts)}]"

    def _object(self, schema: Schema, path: SchemaPath, indent: str) -> str:
        required = dict.fromkeys(name for name in _list(schema.get("required")) if isinstance(name, str))
        properties = _dict(schema.get("properties"))
        fields = [(_key(name) + ("" if name in required else "?"), value) for name, value in properties.items()]
        fields += [(_key(name), True) for name in required if name not in properties]
        for pattern, value in _dict(schema.get("patternProperties")).items():
            fields.append((f"[key: string matching {_json(pattern)}]", value))
        others = schema.get("additionalProperties")
        if (isinstance(others, dict) and others) or (others in (True, {}) and "properties" not in schema):
            fields.append(("[key: string]", others))
        lines = [self._comment(schema["description"], indent)] if _describes_itself(schema) else []
        lines.append("{\n")
        for label, value in fields:
            lines.append(self._property(label, *self._references.flatten(value, path), indent))
        return "".join(lines) + indent + "}"

    def _property(self, label: str, schema: Schema, path: SchemaPath, indent: str) -> str:
        title, description, examples = schema.get("title"), _description(schema), schema.get("examples")
        head = f"{self._comment(title, indent)}{indent}//\n" if isinstance(title, str) else ""
        about = "" if description is None else self._comment(description, indent)
        shown = ""
        if examples:
            self._work.add(members=3 * len(_list(examples)))
            listed = "".join(f"\n- {_quoted(example)}" for example in _list(examples) or [examples])
            shown = self._comment(f"Examples:{listed}", indent)
        default = [f"default: {_default(schema, of_property=True)}"] if "default" in schema else []
        if union := _union_keyword(schema):
            printed = self._union(schema, union, path, indent, is_property=True)
        else:
            printed = self._shape(schema, path, indent + "    ")
        notes = self._with_notes(printed, schema, union, path).notes + default
        if not printed.stacked:
            return f"{head}{about}{shown}{indent}{label}: {printed.text(indent)},{self._trailing(notes, indent)}\n"
        if description is not None and printed.members[0].startswith(self._comment(description, indent + "   ")):
            about = ""
        above = self._comment(", ".join(notes), indent) if notes else ""
        return f"{head}{shown}{about}{above}{indent}{label}:{printed.text(indent)}\n{indent},\n"

    def _union(self, schema: Schema, keyword: str, path: SchemaPath, indent: str, *, is_property: bool) -> _PrintedType:
        variants = [self._references.flatten(variant, path.deeper()) for variant in schema[keyword]]
        if kinds := [kind for kind in _kinds(schema) if kind in _SCALARS or kind in ("object", "array")]:
            variants = [
                ({"type": kinds[0] if len(kinds) == 1 else kinds} | each, its_path) for each, its_path in variants
            ]
        inner = indent + "   "
        if keyword == "anyOf":
            not_null = [variant for variant in variants if variant[0] != {"type": "null"}]
            if len(not_null) == 1:  # an optional value
                printed = self._type_with_description(*not_null[0], indent + "    " if is_property else indent)
                if len(variants) > 1 and "null" not in printed.members:
                    printed.members.append("null")
                return printed
        property_description = _description(schema) if is_property else None
        types, lines = [], []
        for index, (variant, its_path) in enumerate(variants):
            types.append(printed := self._type(variant, its_path, inner))
            description = _description(variant)
            if description is None and "const" in variant and isinstance(variant.get("title"), str):
                description = variant["title"]
            # openai-harmony prints an object's description a second time in these cases.
            repeats_it = keyword == "oneOf" and (index > 0 or property_description is None)
            is_shown_already = description == property_description or (_describes_itself(variant) and not repeats_it)
            remarks = [] if description is None or is_shown_already else [description]
            if variant.get("examples"):
                printed.notes.append(f"examples: {_json(variant['examples'])}")
            if printed.notes:
                remarks.append(f"({', '.join(printed.notes)})" if remarks else ", ".join(printed.notes))
            if "default" in variant:
                remarks.append(f"default: {_default(variant, of_property=is_property)}")
            lines.append(printed.text(inner) + self._trailing([" ".join(remarks)] if remarks else [], inner))
        if keyword == "anyOf" and not any("\n" in line or " // " in line for line in lines):
            return _PrintedType(list(dict.fromkeys(member for printed in types for member in printed.members)), [])
        return _PrintedType(lines, [], stacked=True)


def _union_keyword(schema: Schema) -> str | None:
    """The keyword, `oneOf` or `anyOf`, that gives the schema's type, or None.

    If the schema has a shape of its own, a union beside it is only a further condition.
    """
    for keyword in _UNIONS:
        if keyword in schema and _list(schema[keyword]) and _SHAPE_KEYWORDS.isdisjoint(schema):
            return None if schema.get("required") or isinstance(schema.get("additionalProperties"), dict) else keyword
    return None


def _kinds(schema: Schema) -> list[str]:
    stated = schema.get("type")
    if isinstance(stated, str):
        return [stated]
    if kinds := list(dict.fromkeys(kind for kind in _list(stated) if isinstance(kind, str))):
        return kinds
    implied_by = {"object": _OBJECT_KEYWORDS, "array": _ARRAY_KEYWORDS}
    return [kind for kind, keywords in implied_by.items() if not keywords.isdisjoint(schema)]


def _description(schema: Schema) -> str | None:
    description = schema.get("description")
    return description if isinstance(description, str) else None


def _describes_itself(schema: Schema) -> bool:
    """Whether the schema is an object whose description is printed before its opening brace.

    As in openai-harmony, it is printed there even if it is also printed above the property.
    """
    is_object = schema.get("type") == "object" and _description(schema) is not None
    return is_object and not _union_keyword(schema) and not schema.keys() & {"const", "enum", "$ref"}


def _comment(text: str, indent: str, work: Work) -> str:
    work.add(len(text) + text.count("\n") * len(f"{indent}// "))
    return f"{indent}// " + text.replace("\n", f"\n{indent}// ") + "\n"


def _key(name: str) -> str:
    return name if name.replace("$", "_").isidentifier() else _json(name)


def _default(schema: Schema, *, of_property: bool) -> str:
    if not _list(schema.get("enum")):
        return _quoted(schema["default"])
    return _bare(schema["default"]) if of_property else _json(schema["default"])


def _bare(value: Any) -> str:
    return value if isinstance(value, str) and "\n" not in value else _json(value)


def _quoted(value: Any) -> str:
    return f'"{value}"' if isinstance(value, str) and "\n" not in value else _json(value)


def _json(value: Any) -> str:
    try:
        text = _dumps(value)
    except (RecursionError, ValueError):
        return "(too large to show)"
    may_fit = len(text) < _LONGER_THAN_ANY_CONTEXT
    return _STRING_OR_EXPONENT.sub(_as_rust_prints, text) if may_fit and ("e-" in text or "e+" in text) else text


def _as_rust_prints(match: re.Match[str]) -> str:
    if not match[3]:
        return match[0]
    return f"0.0000{match[1]}{match[2]}" if match[3] == "-05" else f"{match[0].partition('e')[0]}e{int(match[3])}"


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
