"""Finds what makes a JSON Schema unusable, and which draft to read it as.

Validating against the meta-schema takes milliseconds a tool, and refuses the mixed drafts that generators write.
"""

from collections.abc import Callable
from typing import Any

import referencing  # jsonschema's own dependency
import referencing.exceptions
from referencing.jsonschema import DRAFT3, DRAFT7, DRAFT201909, DRAFT202012, specification_with

_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_type(value: Any) -> bool:
    return value in _TYPES or (isinstance(value, list) and bool(value) and all(name in _TYPES for name in value))


_ONE, _LIST, _MAP = "a schema", "a list of schemas that is not empty", "an object of schemas"
_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    keyword: (wanted, fits)
    for keywords, wanted, fits in (
        ("type", f"one of {', '.join(_TYPES)}, or a list of them", _is_type),
        ("required", "a list of names", _are_names),
        ("enum", "a list", lambda value: isinstance(value, list)),
        ("pattern $ref $dynamicRef $id $anchor $dynamicAnchor", "a string", lambda value: isinstance(value, str)),
        ("uniqueItems", "true or false", lambda value: isinstance(value, bool)),
        ("minimum maximum", "a number", _is_number),
        ("exclusiveMinimum exclusiveMaximum", "a number", lambda value: isinstance(value, int | float)),
        ("multipleOf", "a number above 0", lambda value: _is_number(value) and value > 0),
        (
            "minLength maxLength minItems maxItems minContains maxContains minProperties maxProperties",
            "a whole number, 0 or more",
            lambda value: _is_number(value) and value >= 0 and value % 1 == 0,
        ),
        (
            "dependentRequired",
            "an object of lists of names",
            lambda value: isinstance(value, dict) and all(map(_are_names, value.values())),
        ),
        (
            "items additionalItems unevaluatedItems contains additionalProperties unevaluatedProperties propertyNames"
            " not if then else",
            _ONE,
            lambda value: True,
        ),
        ("allOf anyOf oneOf prefixItems", _LIST, lambda value: isinstance(value, list) and bool(value)),
        (
            "properties patternProperties dependentSchemas dependencies $defs definitions",
            _MAP,
            lambda value: isinstance(value, dict),
        ),
    )
    for keyword in keywords.split()
}


class _Defect(Exception):
    def __init__(self, value: Any, wanted: str) -> None:
        super().__init__(f"{repr(value)[:200]} is not {wanted}.")
        self.path = ""


class Survey:
    """One walk over a schema."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = schema
        self._references: list[tuple[str, tuple[Any, ...]]] = []  # each with the subschemas around it that have an id
        self._malformed = None
        named = schema.get("$schema")
        self.draft = specification_with(named if isinstance(named, str) else "", DRAFT202012)
        try:
            if self.draft is not DRAFT3:  # its keywords have other forms
                self._walk(schema, ())
        except _Defect as defect:
            self._malformed = f"At ${defect.path}: {defect}"

    def defect(self, tick: Callable[[], None]) -> str | None:
        if self._malformed:
            return self._malformed
        for reference, scopes in self._references:
            tick()
            if not scopes and _is_plain_path(self._schema, reference):
                continue
            resolver = referencing.Registry().resolver_with_root(self.draft.create_resource(self._schema))
            for scope in scopes:
                if scope is not self._schema:
                    resolver = resolver.in_subresource(self.draft.create_resource(scope))
            try:
                resolver.lookup(reference)
            except (referencing.exceptions.Unresolvable, ValueError, TypeError):
                return f"The reference {reference[:200]!r} does not point inside the schema."
        return None

    def _walk(self, schema: Any, scopes: tuple[Any, ...]) -> None:
        if not isinstance(schema, dict):
            if isinstance(schema, bool):
                return
            raise _Defect(schema, _ONE)
        if "$id" in schema or "id" in schema:
            scopes = (*scopes, schema)
        for keyword, value in schema.items():
            if keyword not in _RULES:
                continue
            wanted, fits = _RULES[keyword]
            step: str | int | None = None
            try:
                if not fits(value):
                    raise _Defect(value, wanted)
                if wanted is _MAP:
                    for step, child in value.items():  # noqa: B007
                        if not (keyword == "dependencies" and _are_names(child)):
                            self._walk(child, scopes)
                elif wanted is _LIST or (keyword == "items" and isinstance(value, list)):
                    if keyword == "items" and self.draft is DRAFT202012:
                        self.draft = DRAFT201909  # the last that has this form
                    for step, child in enumerate(value):  # noqa: B007
                        self._walk(child, scopes)
                elif wanted is _ONE:
                    self._walk(value, scopes)
                elif keyword in ("$ref", "$dynamicRef"):
                    self._references.append((value, scopes))
                elif keyword == "$id" and value.startswith("#") and self.draft in (DRAFT202012, DRAFT201909):
                    self.draft = DRAFT7
            except _Defect as defect:
                inner = "" if step is None else f"[{step}]" if isinstance(step, int) else f".{step[:100]}"
                defect.path = f".{keyword}{inner}{defect.path}"
                raise


def _is_plain_path(node: Any, reference: str) -> bool:
    """Whether this is a usual reference, such as `#/$defs/Name`, and leads somewhere."""
    start, *steps = reference.split("/")
    for step in steps:
        node = node.get(step) if isinstance(node, dict) else None
    return start == "#" and isinstance(node, dict)
