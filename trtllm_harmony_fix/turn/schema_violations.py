"""Checks a value with jsonschema, patched where it would refuse valid values.

Only the helper process imports this module, because it changes jsonschema for the whole process.
"""

import decimal
import json
import math
import sys
from collections.abc import Iterator
from typing import Any

import jsonschema
import referencing.jsonschema as drafts
from jsonschema import Draft201909Validator, Draft202012Validator, ValidationError
from referencing import Registry

from .schema_defects import Schema, describe, draft_of
from .schema_patterns import PatternSearch

Errors = Iterator[ValidationError]

# An unreadable pattern is taken to match. Under these keywords a false match can itself cause an error.
_HURT_BY_A_MATCH = frozenset(
    {
        "anyOf",
        "oneOf",
        "not",
        "then",
        "else",
        "contains",
        "patternProperties",
        "unevaluatedItems",
        "unevaluatedProperties",
    }
)
_EXACT = decimal.Context(decimal.MAX_PREC, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)
_STOCK, _STOCK_2019 = Draft202012Validator.VALIDATORS, Draft201909Validator.VALIDATORS

# jsonschema has no setting for the dialect of patterns: these modules of it call `re.search`.
_patterns = PatternSearch()
for _module in ("_keywords", "_legacy_keywords", "_utils"):
    vars(sys.modules[f"jsonschema.{_module}"])["re"] = _patterns


def violation(schema: Schema, text: str) -> str | None:
    try:
        value = json.loads(text, parse_float=_Number, parse_int=_integer)
    except json.JSONDecodeError as error:
        return f"At $: not JSON ({error})."
    _patterns.met_unreadable = False
    validator = _VALIDATORS[draft_of(schema).name](schema, registry=Registry())  # an empty registry fetches nothing
    for found in validator.iter_errors(value):
        if not _patterns.met_unreadable or _HURT_BY_A_MATCH.isdisjoint(found.schema_path):
            return describe(jsonschema.exceptions.best_match([found]))
    if _patterns.met_unreadable:
        raise ValueError("The schema has a pattern that cannot be read.")
    return None


class _Number(float):
    """A number that remembers how it was written."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def _integer(text: str) -> int | float:
    return int(text) if len(text) <= 4000 else _Number(text)  # int() is quadratic, and refuses very long numbers


def _is_multiple(number: float, divisor: float) -> bool:
    (sign, digits, exponent), unit = decimal.Decimal(repr(number)).as_tuple(), decimal.Decimal(repr(divisor))
    # Cap the exponent, to keep the division cheap. Further zeros add no factor that the divisor could still need.
    exponent = min(int(exponent), unit.adjusted() + 4 * len(repr(divisor)))
    return not _EXACT.remainder(decimal.Decimal((sign, digits, exponent)), unit)


def _is_integer(checker: Any, value: Any) -> bool:
    return type(value) is int or (isinstance(value, _Number) and _is_multiple(value, 1))


def _multiple_of(validator: Any, divisor: Any, value: Any, schema: Any) -> Errors:
    if validator.is_type(value, "number") and not _is_multiple(value, divisor):
        yield ValidationError(f"{value!r} is not a multiple of {divisor}")


def _bound(keyword: str, exclusive: str) -> dict[str, Any]:
    """Checks for a bound and its exclusive form, which in draft 4 and OpenAPI is a boolean beside the bound."""

    def inclusive_or_switched(validator: Any, limit: Any, value: Any, schema: Any) -> Any:
        return _STOCK[exclusive if schema.get(exclusive) is True else keyword](validator, limit, value, schema)

    def unless_a_switch(validator: Any, limit: Any, value: Any, schema: Any) -> Any:
        return None if isinstance(limit, bool) else _STOCK[exclusive](validator, limit, value, schema)

    return {keyword: inclusive_or_switched, exclusive: unless_a_switch}


def _items(validator: Any, items: Any, value: Any, schema: Any) -> Any:
    return (_STOCK_2019 if isinstance(items, list) else _STOCK)["items"](validator, items, value, schema)


def _additional_items(validator: Any, rest: Any, value: Any, schema: Any) -> Errors:
    if isinstance(schema.get("items"), list):
        yield from _STOCK_2019["additionalItems"](validator, rest, value, schema)


def _unique_items(validator: Any, unique: Any, value: Any, schema: Any) -> Errors:
    if unique and isinstance(value, list) and len(set(map(_frozen, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((name, _frozen(member)) for name, member in value.items())
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    if isinstance(value, _Number) and math.isinf(value):
        return decimal.Decimal(repr(value))
    return (bool, value) if isinstance(value, bool) else value


def _additional_properties(validator: Any, rest: Any, value: Any, schema: Any) -> Errors:
    """Try each pattern separately. jsonschema joins the patterns into one, which mixes up their flags and groups."""
    for name in value if isinstance(value, dict) else ():
        is_matched = any(_patterns.search(pattern, name) for pattern in schema.get("patternProperties", ()))
        if not is_matched and name not in schema.get("properties", ()):
            yield from _STOCK["additionalProperties"](validator, rest, {name: value[name]}, {})


def _unevaluated_properties_2019(*arguments: Any) -> Any:
    """Report an error only if jsonschema's checks for 2019-09 and 2020-12 both do.

    The first overlooks a schema under `additionalProperties`, and the second overlooks `$recursiveRef`.
    """
    return list(_STOCK["unevaluatedProperties"](*arguments)) and _STOCK_2019["unevaluatedProperties"](*arguments)


def _allowing_null(keyword: str, check: Any) -> Any:
    def check_unless_null(validator: Any, argument: Any, value: Any, schema: Any) -> Any:
        if value is None and schema.get("nullable") is True:
            return None
        if value is None and keyword == "enum" and isinstance(schema.get("type"), list) and "null" in schema["type"]:
            return None  # OpenAI's guide makes an enum optional in this way, and the prompt shows it so
        _require_stack_room()
        return check(validator, argument, value, schema)

    return check_unless_null


def _require_stack_room() -> None:
    """Raise RecursionError near the stack's limit, because one inside jsonschema's Rust dependency would panic."""
    try:
        sys._getframe(sys.getrecursionlimit() - 100)
    except ValueError:
        return
    raise RecursionError


def _patched(stock: Any) -> Any:
    keywords = stock.VALIDATORS | _bound("minimum", "exclusiveMinimum") | _bound("maximum", "exclusiveMaximum")
    keywords |= {
        "multipleOf": _multiple_of,
        "items": _items,
        "prefixItems": _STOCK["prefixItems"],
        "additionalItems": _additional_items,
        "uniqueItems": _unique_items,
        "additionalProperties": _additional_properties,
    }
    keywords.setdefault("dependencies", jsonschema.Draft7Validator.VALIDATORS["dependencies"])
    keywords.setdefault("unevaluatedProperties", _STOCK["unevaluatedProperties"])
    if stock is Draft201909Validator:
        keywords["unevaluatedProperties"] = _unevaluated_properties_2019
    return jsonschema.validators.extend(  # type: ignore[no-untyped-call]
        stock,
        {keyword: _allowing_null(keyword, check) for keyword, check in keywords.items()},
        version=stock.__name__,  # registers the validator, so that a nested `$schema` does not select the stock one
        type_checker=stock.TYPE_CHECKER.redefine("integer", _is_integer),
    )


_VALIDATORS = {
    drafts.DRAFT3.name: _patched(jsonschema.Draft3Validator),
    drafts.DRAFT4.name: _patched(jsonschema.Draft4Validator),
    drafts.DRAFT6.name: _patched(jsonschema.Draft6Validator),
    drafts.DRAFT7.name: _patched(jsonschema.Draft7Validator),
    drafts.DRAFT201909.name: _patched(Draft201909Validator),
    drafts.DRAFT202012.name: _patched(Draft202012Validator),
}
