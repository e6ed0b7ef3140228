"""Reads a JSON Schema `pattern` as ECMA-262 does. Syntax that only Python or Rust has, such as `(?i)`, is kept."""

import functools
import re

import regex

_SETS = {
    "d": "0-9",
    "w": "0-9A-Za-z_",
    "s": r"\t-\r\p{Zs}\u2028\u2029\ufeff",
}
_ESCAPE = r"""\\(?:
    [pPu]\{[^}]*\} | [pP][A-Z] | u[dD][89abAB][\da-fA-F]{2}\\u[dD][c-fC-F][\da-fA-F]{2} | u[\da-fA-F]{4}
  | U[\da-fA-F]{8} | x[\da-fA-F]{2} | c[A-Za-z] | k<\w+> | \d+ | .
)"""
_TOKEN = re.compile(rf"{_ESCAPE} | \[(?:\\.|\[:\^?[a-z]+:\]|[^\]\\])*\] | \{{\d+,?\d*\}} | .", re.DOTALL | re.VERBOSE)
_MEMBER = rf"{_ESCAPE} | \[:\^?[a-z]+:\] | ."
_MEMBER_OR_RANGE = re.compile(rf"({_MEMBER})(?:-({_MEMBER}))?", re.DOTALL | re.VERBOSE)
_OUTSIDE_A_CLASS = {
    "$": r"\Z",
    ".": r"[^\n\r\u2028\u2029]",
    "{": r"\{",
    "[]": "(?!)",
    "[^]": "(?s:.)",
    r"\b": r"(?a:\b)",
    r"\B": r"(?a:\B)",
    r"\A": r"\A",
    r"\Z": r"\Z",
    r"\z": r"\Z",
}
# Python or Rust syntax that changes what the rest of a pattern means.
_NOT_ECMA = re.compile(r"\(\?[a-z]*[msxu][a-z]*[:)]|\{,\d+\}")


class PatternSearch:
    """Takes the place of the `re` module inside jsonschema, so that patterns follow ECMA-262."""

    met_unreadable = False

    def search(self, pattern: str, text: str) -> bool:
        """Whether the pattern is found in the text. An unreadable pattern matches, and sets `met_unreadable`."""
        compiled = _compile(pattern)
        self.met_unreadable |= compiled is None
        return compiled is None or compiled.search(text) is not None


@functools.lru_cache(256)
def _compile(pattern: str) -> "regex.Pattern[str] | None":
    try:
        if _NOT_ECMA.search(pattern):
            return regex.compile(pattern, cache_pattern=False)
        return regex.compile(_TOKEN.sub(_token, pattern), regex.V1, cache_pattern=False)
    except (regex.error, ValueError, OverflowError, RecursionError):
        return None


def _token(match: re.Match[str]) -> str:
    token = match[0]
    if token in _OUTSIDE_A_CLASS:
        return _OUTSIDE_A_CLASS[token]
    if token.startswith("[") and token != "[":
        opening = "[^" if token.startswith("[^") else "["
        return f"{opening}{_MEMBER_OR_RANGE.sub(_range, token[len(opening) : -1])}]"
    if reference := re.fullmatch(r"\\(?:k<(\w+)>|([1-9]\d*))", token):
        return r"(?({0})\g<{0}>)".format(reference[1] or reference[2])  # a group that took no part matches nothing
    return _member(token) if token.startswith("\\") else token


def _range(match: re.Match[str]) -> str:
    ends = [_member(end) for end in match.groups() if end]
    return (r"\-" if any(end.startswith(("[", r"\p", r"\P")) for end in ends) else "-").join(ends)


def _member(token: str) -> str:
    """A character or a set of them, written so that it means the same inside a class and outside."""
    letter, rest = token[1:2], token[2:]
    if not token.startswith("\\"):
        return token if letter else regex.escape(token, special_only=False)
    if letter.lower() in _SETS:
        return f"[{'^' * letter.isupper()}{_SETS[letter.lower()]}]"
    if letter == "c" and rest:
        return f"\\x{ord(rest) % 32:02x}"
    if letter == "u" and rest.startswith("{"):
        return f"\\U{int(rest[1:-1], 16):08x}"
    if letter == "u" and rest:  # half a surrogate pair raises ValueError, since Python cannot match half a character
        return f"\\U{ord(bytes.fromhex(rest.replace(token[:2], '')).decode('utf-16-be')):08x}"
    if letter.isalpha() and not rest and letter not in "bfnrtv":
        raise ValueError(f"{token} means something different in each dialect")
    return token
