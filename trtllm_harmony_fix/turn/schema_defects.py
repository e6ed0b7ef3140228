"""Finds what makes a JSON Schema unusable, and which draft to read it as."""

from collections.abc import Iterator
from typing import Any

import jsonschema
import referencing  # jsonschema's own dependency
import referencing.exceptions
from referencing.jsonschema import DRAFT3, DRAFT7, DRAFT201909, DRAFT202012, specification_with

Schema = dict[str, Any]

_DEEPEST = 100  # levels; running out of stack inside jsonschema's Rust dependency would be a panic
_HOLD_A_SCHEMA = (
    *("additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_HOLD_A_LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
_HOLD_A_MAP = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_COUNTS = [end + counted for end in ("min", "max") for counted in ("Length", "Items", "Contains", "Properties")]
_TYPE = {"enum": ["array", "boolean", "integer", "null", "number", "object", "string"]}
_NAMES = {"type": "array", "items": {"type": "string"}}
_SCHEMA = {"$ref": "#"}


def _list_or_else(listed: Schema, other: Schema) -> Schema:
    return {"if": {"type": "array"}, "then": listed, "else": other}


# The official meta-schemas refuse the mixed drafts that generators write, and annotations such as a null description.
_META_SCHEMA = {
    "type": ["object", "boolean"],
    "properties": {
        "type": _list_or_else({"items": _TYPE, "minItems": 1}, _TYPE),
        "required": _NAMES,
        "enum": {"type": "array"},
        "uniqueItems": {"type": "boolean"},
        "multipleOf": {"type": "number", "exclusiveMinimum": 0},
        "items": _list_or_else({"items": _SCHEMA}, _SCHEMA),
        "dependentRequired": {"type": "object", "additionalProperties": _NAMES},
        "dependencies": {"type": "object", "additionalProperties": _list_or_else(_NAMES, _SCHEMA)},
        **{name: {"type": "string"} for name in ("pattern", "$ref", "$dynamicRef", "$id", "$anchor", "$dynamicAnchor")},
        **{name: {"type": "number"} for name in ("minimum", "maximum")},
        **{name: {"type": ["number", "boolean"]} for name in ("exclusiveMinimum", "exclusiveMaximum")},
        **{name: {"type": "integer", "minimum": 0} for name in _COUNTS},
        **dict.fromkeys(_HOLD_A_SCHEMA, _SCHEMA),
        **{name: {"type": "array", "items": _SCHEMA, "minItems": 1} for name in _HOLD_A_LIST},
        **{name: {"type": "object", "additionalProperties": _SCHEMA} for name in _HOLD_A_MAP},
    },
}


def defect(schema: Schema) -> str | None:
    draft = draft_of(schema)
    if draft is DRAFT3:  # draft 3's keywords have forms that _META_SCHEMA would refuse
        return None
    if error := next(jsonschema.Draft7Validator(_META_SCHEMA).iter_errors(schema), None):
        return describe(error)
    root = referencing.Registry().resolver_with_root(draft.create_resource(schema))
    for subschema, scopes in _subschemas(schema):
        for reference in (subschema[keyword] for keyword in ("$ref", "$dynamicRef") if keyword in subschema):
            resolver = root
            for scope in scopes:
                resolver = resolver.in_subresource(draft.create_resource(scope))
            try:
                resolver.lookup(reference)
            except (referencing.exceptions.Unresolvable, ValueError, TypeError):
                return f"The reference {reference[:200]!r} does not point inside the schema."
    return None


def draft_of(schema: Schema) -> referencing.Specification[Any]:
    """The draft that the schema names, unless it uses a form that only an earlier one has."""
    draft = specification_with(str(schema.get("$schema")), DRAFT202012)
    for subschema, _ in _subschemas(schema):
        if draft in (DRAFT202012, DRAFT201909) and str(subschema.get("$id")).startswith("#"):
            draft = DRAFT7
        elif draft is DRAFT202012 and isinstance(subschema.get("items"), list):
            draft = DRAFT201909
    return draft


def describe(error: jsonschema.ValidationError) -> str:
    path, message = (
        text if len(text) < 400 else f"{text[:150]}...{text[-200:]}" for text in (error.json_path, error.message)
    )
    return f"At {path}: {message}."


def _subschemas(schema: Schema, scopes: tuple[Schema, ...] = ()) -> Iterator[tuple[Schema, tuple[Schema, ...]]]:
    """Yield the schema and each subschema, with the chain of subschemas that leads to it.

    The `$id`s along that chain decide how its references resolve.
    """
    if len(scopes) > _DEEPEST:
        raise RecursionError
    yield schema, scopes
    for keyword, value in schema.items():
        if keyword in (*_HOLD_A_MAP, "dependencies") and isinstance(value, dict):
            children = list(value.values())
        elif keyword in (*_HOLD_A_SCHEMA, *_HOLD_A_LIST, "items"):
            children = value if isinstance(value, list) else [value]
        else:
            continue
        for child in children:
            if isinstance(child, dict):
                yield from _subschemas(child, (*scopes, child))
