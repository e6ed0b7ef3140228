"""Reads a request's body, within limits, into a pydantic model. A bad value is a BadRequest that names the field."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from .errors import BadRequest

MAX_BYTES = 32 * 1024 * 1024
MAX_DEPTH = 100
M = TypeVar("M", bound=BaseModel)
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
        first = error.errors(include_url=False, include_input=False)[0]
    path = within + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
    problem = first["msg"].removeprefix("Value error, ").replace("Input should", "must").rstrip(".")
    if first["type"].endswith(("_type", "_parsing", "_from_float", "_number")):
        problem = f"must be {_EXPECTED.get(first['type'].partition('_')[0], 'of another type')}"
    problem = _PROBLEMS.get(first["type"], problem if problem[0].islower() else f"is not valid: {problem}")
    raise BadRequest(path.lstrip(".") or None, f"{problem}.")


def load_json(raw: bytes) -> Any:
    # The hook changes nothing. Calling it lets other threads run while a large body is parsed.
    return json.loads(raw, object_hook=lambda parsed: parsed)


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
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        if not (level := [child for node in level for child in _mend_and_list_containers(node)]):
            return body
    raise too_deep


def _mend_and_list_containers(node: Any) -> list[Any]:
    """Replaces half a surrogate pair, which no later step can encode, in the node's own keys and strings.

    Returns the objects and arrays directly within the node.
    """
    containers = []
    if isinstance(node, dict) and not all(map(str.isascii, node)):
        mended = {_whole_characters(key): value for key, value in node.items()}
        node.clear()
        node.update(mended)
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(child, str):
            if not child.isascii():
                node[key] = _whole_characters(child)
        elif isinstance(child, (dict, list)):
            containers.append(child)
    return containers


def _whole_characters(text: str) -> str:
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def compact(value: object) -> str:
    """In ASCII, since some clients split lines at U+2028."""
    return json.dumps(value, separators=(",", ":"))
