"""One check of a schema or a value: jsonschema, with a time limit, and mended where it refuses sound values."""

import contextvars
import decimal
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jsonschema
import referencing.jsonschema as drafts
from jsonschema import Draft201909Validator, Draft202012Validator, ValidationError
from referencing import Registry

from .schema_defects import Survey

Errors = Iterator[ValidationError]

# Under these, taking an unreadable pattern for a match can be the very cause of an error.
_TWO_EDGED = frozenset(
    {"anyOf", "oneOf", "not", "then", "else", "contains", "unevaluatedItems", "unevaluatedProperties"}
)
_IN_PLACE = frozenset({"$ref", "$dynamicRef", "$recursiveRef", "allOf", "dependentSchemas"})
_EXACT = decimal.Context(decimal.MAX_PREC, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)
_CHECK: contextvars.ContextVar["Check"] = contextvars.ContextVar("check")  # jsonschema passes keywords no state


class CannotJudge(Exception):
    """Our own checker reached no verdict. That says nothing about the value."""


class Unfinished(CannotJudge):
    """It might with more time, or in a helper process."""


class Check:
    def __init__(self, seconds: float, search: Callable[[str, str, float], bool | None] | None = None) -> None:
        """Only a helper process gives `search`, and with it leave to do what cannot be interrupted."""
        self._search = search
        self._not_before = time.monotonic() + seconds  # the cheaper clock
        self._deadline = time.thread_time() + seconds
        self._met_unreadable_pattern = False

    def run(self, schema: dict[str, Any], text: str | None) -> str | None:
        """The violation in `text`, or with no text the schema's defect."""
        token = _CHECK.set(self)
        try:
            survey = Survey(schema)
            return survey.defect(self.tick) if text is None else self._violation(schema, survey.draft, text)
        except CannotJudge:
            raise
        except TimeoutError as error:
            raise Unfinished("A pattern ran out of time.") from error
        except Exception as error:
            raise CannotJudge(f"The check raised {type(error).__name__}.") from error
        finally:
            _CHECK.reset(token)

    def tick(self) -> None:
        if time.monotonic() > self._not_before and time.thread_time() > self._deadline:
            raise Unfinished("The check ran out of time.")
        try:  # a RecursionError inside jsonschema's Rust dependency would be a panic
            sys._getframe(sys.getrecursionlimit() - 100)
        except ValueError:
            return
        raise CannotJudge("The check went too deep.")

    def require_helper(self) -> None:
        if not self._search:
            raise Unfinished("The check needs a helper process.")

    def matches(self, pattern: str, text: str) -> bool | None:
        self.require_helper()
        self.tick()
        assert self._search
        found = self._search(pattern, text, max(self._deadline - time.thread_time(), 0.001))
        self._met_unreadable_pattern |= found is None
        return found

    def _violation(self, schema: dict[str, Any], draft: Any, text: str) -> str | None:
        try:
            value = json.loads(text, parse_float=_Number, parse_int=_integer)
        except json.JSONDecodeError as error:
            return f"At $: not JSON ({error})."
        for found in _VALIDATORS[draft.name](schema, registry=Registry()).iter_errors(value):  # it fetches nothing
            if not self._met_unreadable_pattern or _TWO_EDGED.isdisjoint(found.schema_path):
                best = jsonschema.exceptions.best_match([found])
                message = best.message if len(best.message) < 400 else f"{best.message[:150]}...{best.message[-200:]}"
                return f"At {best.json_path}: {message}."
        if self._met_unreadable_pattern:
            raise CannotJudge("The schema has a pattern that cannot be read.")
        return None


class _Number(float):
    """A number that remembers how it was written."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def _integer(text: str) -> int | float:
    return int(text) if len(text) <= 4000 else _Number(text)  # int() is quadratic, and refuses more


def _is_multiple(number: float, divisor: float) -> bool:
    (sign, digits, exponent), unit = decimal.Decimal(repr(number)).as_tuple(), decimal.Decimal(repr(divisor))
    # More zeros than these bring no factor that the divisor could still need.
    exponent = min(int(exponent), unit.adjusted() + 4 * len(repr(divisor)))
    return not _EXACT.remainder(decimal.Decimal((sign, digits, exponent)), unit)


def _is_integer(checker: Any, value: Any) -> bool:
    return type(value) is int or (isinstance(value, _Number) and _is_multiple(value, 1))


def _multiple_of(validator: Any, divisor: Any, value: Any, schema: Any) -> Errors:
    if validator.is_type(value, "number") and not _is_multiple(value, divisor):
        yield ValidationError(f"{value!r} is not a multiple of {divisor}")


def _bound(keyword: str, exclusive: str) -> dict[str, Any]:
    """In draft 4 and OpenAPI, `exclusiveMinimum` is a switch beside `minimum`."""
    stock = Draft202012Validator.VALIDATORS

    def inclusive_or_switched(validator: Any, limit: Any, value: Any, schema: Any) -> Any:
        return stock[exclusive if schema.get(exclusive) is True else keyword](validator, limit, value, schema)

    def unless_a_switch(validator: Any, limit: Any, value: Any, schema: Any) -> Any:
        return None if isinstance(limit, bool) else stock[exclusive](validator, limit, value, schema)

    return {keyword: inclusive_or_switched, exclusive: unless_a_switch}


def _items(validator: Any, items: Any, value: Any, schema: Any) -> Any:
    draft = Draft201909Validator if isinstance(items, list) else Draft202012Validator
    return draft.VALIDATORS["items"](validator, items, value, schema)


def _additional_items(validator: Any, rest: Any, value: Any, schema: Any) -> Errors:
    if isinstance(schema.get("items"), list):
        yield from Draft201909Validator.VALIDATORS["additionalItems"](validator, rest, value, schema)


def _unique_items(validator: Any, unique: Any, value: Any, schema: Any) -> Errors:
    if unique and isinstance(value, list) and len(set(map(_frozen, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _frozen(value: Any) -> Any:
    _CHECK.get().tick()
    if isinstance(value, dict):
        return frozenset((name, _frozen(member)) for name, member in value.items())
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    if isinstance(value, _Number) and math.isinf(value):
        return decimal.Decimal(repr(value))
    return (bool, value) if isinstance(value, bool) else value


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and _CHECK.get().matches(pattern, value) is False:
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Errors:
    for pattern, subschema in patterns.items() if isinstance(value, dict) else ():
        for name, member in value.items():
            if _CHECK.get().matches(pattern, name):
                yield from validator.descend(member, subschema, path=name)


def _may_match(patterns: Any, name: str) -> bool:
    return any(_CHECK.get().matches(pattern, name) is not False for pattern in patterns)


def _additional_properties(validator: Any, rest: Any, value: Any, schema: Any) -> Errors:
    for name in value if isinstance(value, dict) else ():
        if name not in schema.get("properties", ()) and not _may_match(schema.get("patternProperties", ()), name):
            yield from _other_property(validator, rest, value, name)


def _other_property(validator: Any, rest: Any, value: Any, name: str) -> Errors:
    if rest is False:
        yield ValidationError(f"Additional properties are not allowed ({name!r} was unexpected)")
    else:
        yield from validator.descend(value[name], rest, path=name)


class _Probe(dict[str, Any]):
    """Stands in for an object, to learn which of its properties a schema evaluates."""

    def __init__(self, value: dict[str, Any]) -> None:
        super().__init__(value)
        self.evaluated: set[str] = set()

    def visit(self, validator: Any, keyword: str, argument: Any, schema: Any) -> None:
        def holds(subschema: Any) -> bool:
            return next(validator.descend(dict(self), subschema), None) is None

        branches = []
        if keyword == "properties":
            self.evaluated.update(argument)
        elif keyword == "patternProperties":
            self.evaluated.update(name for name in self if _may_match(argument, name))
        elif keyword in ("additionalProperties", "unevaluatedProperties"):
            self.evaluated.update(self)
        elif keyword in ("anyOf", "oneOf"):
            branches = list(filter(holds, argument))
        elif keyword == "if":
            branches = [argument, schema.get("then", True)] if holds(argument) else [schema.get("else", True)]
        for branch in branches:
            list(validator.descend(self, branch))


def _unevaluated_properties(validator: Any, rest: Any, value: Any, schema: Any) -> Errors:
    """jsonschema's own reads `patternProperties` with `re`."""
    if isinstance(value, dict):
        probe = _Probe(value)
        list(validator.descend(probe, {key: schema[key] for key in schema.keys() - {"unevaluatedProperties", "$id"}}))
        for name in value:
            if name not in probe.evaluated:
                yield from _other_property(validator, rest, value, name)


def _guarded(keyword: str, function: Any) -> Any:
    def guarded(validator: Any, argument: Any, value: Any, schema: Any) -> Any:
        check = _CHECK.get()
        check.tick()
        if value is None and schema.get("nullable") is True:
            return None
        if value is None and keyword == "enum" and isinstance(schema.get("type"), list) and "null" in schema["type"]:
            return None  # how OpenAI's guide makes an enum optional, and how the model is shown it
        if isinstance(value, _Probe) and keyword not in _IN_PLACE:
            return value.visit(validator, keyword, argument, schema)
        if keyword == "unevaluatedItems":
            check.require_helper()
        return function(validator, argument, value, schema)

    return guarded


def _mended(stock: Any) -> Any:
    keywords = stock.VALIDATORS | _bound("minimum", "exclusiveMinimum") | _bound("maximum", "exclusiveMaximum")
    keywords |= {
        "multipleOf": _multiple_of,
        "items": _items,
        "prefixItems": Draft202012Validator.VALIDATORS["prefixItems"],
        "additionalItems": _additional_items,
        "uniqueItems": _unique_items,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "unevaluatedProperties": _unevaluated_properties,
    }
    keywords.setdefault("dependencies", jsonschema.Draft7Validator.VALIDATORS["dependencies"])
    mended = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
        stock,
        {keyword: _guarded(keyword, function) for keyword, function in keywords.items()},
        type_checker=stock.TYPE_CHECKER.redefine("integer", _is_integer),
    )
    descend, evolve = mended.descend, mended.evolve

    def descend_in_time(validator: Any, *arguments: Any, **options: Any) -> Any:
        _CHECK.get().tick()
        return descend(validator, *arguments, **options)

    def evolve_mended(validator: Any, **changes: Any) -> Any:
        schema = changes.get("schema", validator.schema)
        if isinstance(schema, dict) and "$schema" in schema:  # it would switch to a stock validator
            changes["schema"] = {key: value for key, value in schema.items() if key != "$schema"}
        return evolve(validator, **changes)

    mended.descend, mended.evolve = descend_in_time, evolve_mended
    return mended


_VALIDATORS = {
    drafts.DRAFT3.name: _mended(jsonschema.Draft3Validator),
    drafts.DRAFT4.name: _mended(jsonschema.Draft4Validator),
    drafts.DRAFT6.name: _mended(jsonschema.Draft6Validator),
    drafts.DRAFT7.name: _mended(jsonschema.Draft7Validator),
    drafts.DRAFT201909.name: _mended(Draft201909Validator),
    drafts.DRAFT202012.name: _mended(Draft202012Validator),
}
