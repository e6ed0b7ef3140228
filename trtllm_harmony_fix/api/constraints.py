"""What the answer must look like, in the spellings of vLLM, SGLang, llama.cpp, Ollama and NVIDIA's NIM.

Each becomes the `response_format` that means the same.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from .body import load_json
from .errors import BadRequest

Format = dict[str, Any]


def is_neutral(value: Any) -> bool:
    return value in (None, False, 0, "", {}, [])


def _schema(field: str, given: Any) -> Format:
    try:
        schema = load_json(given.encode()) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise BadRequest(field, "must be a JSON schema.")
    return {"type": "json_schema", "schema": schema, "strict": True}  # vLLM and the others always enforce a schema


def _any_object(field: str, given: Any) -> Format:
    return {"type": "json_object"}


def _json_or_schema(field: str, given: Any) -> Format:
    return _any_object(field, given) if given == "json" else _schema(field, given)


def _text(field: str, given: Any) -> str:
    if not isinstance(given, str):
        raise BadRequest(field, "must be a string.")
    return given


def _regex(field: str, given: Any) -> Format:
    return {"type": "regex", "regex": _text(field, given)}


def _grammar(field: str, given: Any) -> Format:
    return {"type": "ebnf", "ebnf": _text(field, given)}


def _choice(field: str, given: Any) -> Format:
    if not (isinstance(given, list) and all(isinstance(choice, str) for choice in given)):
        raise BadRequest(field, "must be an array of strings.")
    return _grammar(field, "root ::= " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in given))


def _structural_tag(field: str, given: Any) -> Format:
    return _schema(field, given)["schema"] | {"type": "structural_tag"}  # type: ignore[no-any-return]


def _as_on_chat(field: str, given: Any) -> Format:
    if not isinstance(given, dict):
        raise BadRequest(field, "must be an object.")
    return given


_PREFIXES = ("guided_", "structured_outputs.", "nvext.guided_")
_KINDS: dict[str, Callable[[str, Any], Format]] = {
    "json": _schema,
    "json_object": _any_object,
    "regex": _regex,
    "choice": _choice,
    "grammar": _grammar,
    "structural_tag": _structural_tag,
}
_SPELLINGS = {
    **{f"{prefix}{kind}": read for kind, read in _KINDS.items() for prefix in _PREFIXES},
    **{"json_schema": _schema, "regex": _regex, "ebnf": _grammar, "grammar": _grammar, "format": _json_or_schema},
    "structural_tag": _structural_tag,
    "response_format": _as_on_chat,  # chat's field, when it is sent to Responses or Messages
}
CONSTRAINT_FIELDS = frozenset(name.partition(".")[0] for name in _SPELLINGS)


def formats_in(fields: Mapping[str, Any]) -> dict[str, Format]:
    """The formats that these fields ask for, each as a `response_format`, keyed by the field's name."""
    given = dict(fields)
    for outer in ("structured_outputs", "nvext"):
        if not isinstance(nested := fields.get(outer) or {}, dict):
            raise BadRequest(outer, "must be an object.")
        given |= {f"{outer}.{name}": value for name, value in nested.items()}
    if isinstance(as_on_chat := given.get("response_format"), dict) and as_on_chat.get("type") in (None, "text"):
        given["response_format"] = None
    if not isinstance(given.get("format"), dict) and given.get("format") != "json":
        given["format"] = None  # Ollama's `format` is a schema or "json"; any other value is not a constraint
    return {name: read(name, given[name]) for name, read in _SPELLINGS.items() if not is_neutral(given.get(name))}
