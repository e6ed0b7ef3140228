"""Checks on JSON that the model wrote. Nothing here rewrites a value."""

import json
import re
from typing import NoReturn

_SPACE = " \t\r\n"
_OBJECT_OPENING = re.compile(r'\s*\{\s*["}]')
_STRING = re.compile(r'"[^"\\]*(?:\\.?[^"\\]*)*("?)', re.DOTALL)


def _reject(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


# Numbers stay text: only their form matters, and Python refuses to convert very long ones.
_SYNTAX = json.JSONDecoder(parse_constant=_reject, parse_int=str, parse_float=str)


def _value_end(text: str) -> int | None:
    try:
        return _SYNTAX.raw_decode(text, len(text) - len(text.lstrip(_SPACE)))[1]
    except (ValueError, RecursionError):
        return None


def is_json(text: str) -> bool:
    end = _value_end(text)
    return end is not None and not text[end:].strip(_SPACE)


def resembles_json(text: str) -> bool:
    """True for JSON, and for an object that starts well and is then broken."""
    return bool(_OBJECT_OPENING.match(text)) or is_json(text)


def skeleton(text: str) -> str:
    """The text with its JSON strings emptied. An unfinished string leaves a single quotation mark."""
    return _STRING.sub(r'"\1', text)


def after_first_value(text: str) -> str:
    """The text after the first JSON value. Empty if the text does not start with a whole value."""
    return text[_value_end(text) or len(text) :]


def arguments_in(body: str) -> str | None:
    """The body as written, less any extra closing brackets, if it is one JSON object. Otherwise None."""
    end = _value_end(body) if _OBJECT_OPENING.match(body) else None
    if end is None or body[end:].strip(_SPACE + ")]}"):
        return None
    return body[:end] if body[end:].strip(_SPACE) else body
