"""Reads a request's body, within limits, into a pydantic model. A bad value is a BadRequest that names the field."""

import contextlib
import json
import re
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from .errors import BadRequest
from .limits import MAX_CONTAINERS, MAX_DEPTH, MAX_DIGITS, MAX_FIELDS, MAX_VALUES, too_large

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")
Array = Annotated[list[T], Field(fail_fast=True)]  # pydantic would otherwise build an error for each bad item
_ERRORS_LISTED = 10_000
# A body of up to this many bytes is quick to parse, or to decode, whatever it holds.
_QUICK_TO_PARSE, _QUICK_TO_DECODE = 1 << 20, 4 << 20
# Deleting these bytes leaves only `{`, `[` and `,`. There is one of those for each value in an object or array.
_ALL_OTHER_BYTES = bytes(set(range(256)) - set(b"{[,"))
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_EXPECTED = {
    "bool": "true or false",
    "int": "an integer",
    "float": "a number",
    "finite": "a finite number",
    "string": "a string",
    "list": "an array",
    "dict": "an object",
    "model": "an object",
}
_PROBLEMS = {"missing": "is missing", "extra_forbidden": "is not a known field", "too_short": "must not be empty"}


class BodyPart(BaseModel):
    """An object in a request's body, or the body itself."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


def validated(model: type[M], given: Any, within: str = "") -> M:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        # Only TensorRT-LLM's own models report so many errors. Listing them is slow, and pydantic lists all or none.
        if error.error_count() > _ERRORS_LISTED:
            raise BadRequest(within or None, f"The request has {error.error_count()} bad values.") from None
        first = error.errors(include_url=False, include_input=False)[0]
    path = within + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
    problem = first["msg"].removeprefix("Value error, ").replace("Input should", "must").rstrip(".")
    if first["type"].endswith(("_type", "_parsing", "_from_float", "_number")):
        problem = f"must be {_EXPECTED.get(first['type'].partition('_')[0], 'of another type')}"
    if first["type"].endswith("too_long"):
        unit = "characters" if first["type"] == "string_too_long" else "items"
        raise too_large(path.lstrip("."), f"has more than {first['ctx']['max_length']} {unit}.")
    problem = _PROBLEMS.get(first["type"], problem if problem[0].islower() else f"is not valid: {problem}")
    raise BadRequest(path.lstrip(".") or None, f"{problem}.")


def load_json(raw: bytes) -> Any:
    """Parses JSON, within the limits on a body's size.

    Raises ValueError or RecursionError if `raw` is not JSON, and BadRequest if it would cost too much to parse.
    """
    text = _decoded(raw)
    if (
        len(raw) > _QUICK_TO_PARSE
        and _size_error(*_upper_bounds(raw))
        and (size_error := _size_error(*_upper_bounds(_outside_strings(text))))
    ):
        with contextlib.suppress(ValueError):
            # This raises RecursionError if deep nesting is why the body has so many containers.
            json.loads(text[:MAX_CONTAINERS])
        raise size_error
    # The object hook changes nothing. Calling it lets other threads run while a large body is parsed.
    return json.loads(text, object_hook=lambda parsed: parsed, parse_int=_integer)


def _decoded(raw: bytes) -> str:
    """Decodes the bytes as `json.loads` would.

    Lone surrogates are slow to decode, so only a small body may have any.
    """
    is_small = len(raw) <= _QUICK_TO_DECODE
    try:
        return raw.decode(json.detect_encoding(raw), "surrogatepass" if is_small else "strict")
    except UnicodeDecodeError as error:
        if is_small:
            raise
        raise BadRequest(None, f"The body is not JSON: {error}", code="invalid_json") from None


def _size_error(containers: int, values: int) -> BadRequest | None:
    if containers <= MAX_CONTAINERS and values <= MAX_VALUES:
        return None
    what = f"{MAX_VALUES} values" if values > MAX_VALUES else f"{MAX_CONTAINERS} objects and arrays"
    return too_large(None, f"The body has more than {what}. Send a shorter conversation, or fewer tools.")


def _upper_bounds(raw: bytes) -> tuple[int, int]:
    """Upper bounds on the numbers of containers and of values in this JSON, from counting its punctuation."""
    punctuation = raw.translate(None, _ALL_OTHER_BYTES)
    return len(punctuation) - punctuation.count(b","), len(punctuation)


def _outside_strings(text: str) -> bytes:
    """The JSON with its strings removed. Removal stops after the most strings that a valid body can have."""
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    return b"".join(unescaped.split(b'"', 4 * MAX_VALUES)[::2])


def _integer(digits: str) -> int:
    if len(digits) > MAX_DIGITS:
        raise too_large(None, f"The body has a number of more than {MAX_DIGITS} digits.")
    return int(digits)


def parse_object(raw: bytes) -> dict[str, Any]:
    too_deep = BadRequest(None, f"The body is nested more than {MAX_DEPTH} deep.", code="request_too_deep")
    try:
        body = load_json(raw)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadRequest(None, f"The body is not JSON: {error}", code="invalid_json") from error
    if not isinstance(body, dict):
        raise BadRequest(None, "The body must be a JSON object.", code="invalid_json")
    if len(body) > MAX_FIELDS:
        raise too_large(None, f"The body has more than {MAX_FIELDS} fields.")
    level: list[Any] = [body]
    containers = values = 0
    for _ in range(MAX_DEPTH):
        containers, values = containers + len(level), values + sum(map(len, level))
        if size_error := _size_error(containers, values):
            raise size_error
        if not (level := [child for node in level for child in _fix_surrogates_and_list_containers(node)]):
            return body
    raise too_deep


def _fix_surrogates_and_list_containers(node: Any) -> list[Any]:
    """Replaces half a surrogate pair, which no later step can encode, in the node's own keys and strings.

    Returns the objects and arrays directly within the node.
    """
    containers = []
    if isinstance(node, dict) and not all(map(str.isascii, node)):
        mended = {_without_lone_surrogates(key): value for key, value in node.items()}
        node.clear()
        node.update(mended)
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(child, str):
            if not child.isascii():
                node[key] = _without_lone_surrogates(child)
        elif isinstance(child, (dict, list)):
            containers.append(child)
    return containers


def _without_lone_surrogates(text: str) -> str:
    try:
        text.encode()  # far quicker than the search
    except UnicodeEncodeError:
        return _LONE_SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)
    return text


def compact(value: object) -> str:
    """JSON without spaces. It is all ASCII, because some clients split lines at U+2028."""
    return json.dumps(value, separators=(",", ":"))
