"""The child process of schemas.py: one JSON question a line in, one verdict a line out."""

import functools
import json
import re
import signal
import sys
from collections.abc import Iterator
from typing import Any

import jsonschema
import referencing  # jsonschema's own dependency
import referencing.exceptions
import referencing.jsonschema


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    try:
        compiled = re.compile(pattern)
    except re.error:
        return  # valid in JSON Schema's dialect but not in Python's, such as \p{L}
    if isinstance(instance, str) and not compiled.search(instance):
        yield jsonschema.ValidationError(f"{instance!r} does not match {pattern!r}")


def _dialect(schema: Any) -> Any:
    is_named = isinstance(schema.get("$schema"), str)
    default = jsonschema.Draft202012Validator
    return jsonschema.validators.validator_for(schema, default) if is_named else default


def _follow_references(resource: Any, resolver: Any) -> None:
    resolver = resolver.in_subresource(resource)
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(resource.contents, dict) and isinstance(resource.contents.get(keyword), str):
            resolver.lookup(resource.contents[keyword])
    for subresource in resource.subresources():
        _follow_references(subresource, resolver)


@functools.lru_cache(maxsize=256)  # an agent sends the same tools with every request
def _defect(schema_text: str) -> str | None:
    schema = json.loads(schema_text)
    try:
        _dialect(schema).check_schema(schema, format_checker=None)
        resource = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
        _follow_references(resource, referencing.Registry().resolver_with_root(resource))
    except jsonschema.SchemaError as error:
        return f"At {error.json_path}: {error.message[:200]}."
    except referencing.exceptions.Unresolvable as error:
        return f"The reference {error.ref[:200]!r} does not point inside the schema."
    return None


def _violation(schema: Any, text: str) -> str | None:
    dialect = jsonschema.validators.extend(_dialect(schema), {"pattern": _pattern})  # type: ignore[no-untyped-call]
    validator = dialect(schema, registry=referencing.Registry())  # an empty registry fetches nothing
    error = jsonschema.exceptions.best_match(validator.iter_errors(json.loads(text)))
    return f"At {error.json_path}: {error.message}." if error else None


def main(time_limit: float) -> None:
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_REAL, time_limit)  # SIGALRM ends the process
        question = json.loads(line)
        schema, text = question["schema"], question["text"]
        try:
            reply = {"problem": _defect(json.dumps(schema)) if text is None else _violation(schema, text)}
        except Exception as error:
            reply = {"error": f"The check raised {type(error).__name__}."}
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
