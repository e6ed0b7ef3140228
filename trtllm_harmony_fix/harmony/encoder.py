"""Turns a client's text into ordinary tokens, in linear time.

The tokenizer splits text into words, takes time quadratic in a word's length, and holds the GIL throughout. So it is
given one short window at a time, cut where it would have split anyway. Only a run that fills a window is cut elsewhere.
"""

import functools
import re
import string
from array import array
from collections.abc import Callable
from typing import Any

MAX_TOKEN_BYTES = 128

_WINDOW, _WIDE_WINDOW = 768, 320  # characters; the wide window is for text of mostly multi-byte characters
_REMEMBERED = 8192  # cached parts, about 15 MB; an agent resends its whole conversation with each request
_UP_TO_LAST_SPLIT = re.compile(
    r""".*(?:
        \S(?=[ \t])
      | [\r\n](?=[^\s/])
      | [^\W_](?=[\r\n!-&(-/:-@\[-`{-~\u3001\u3002\uff0c])  # a word and punctuation, but for the ' of "it's"
      | [!-/:-~](?=[0-9])
      | [0-9](?=[A-Za-z])
    )""",
    re.DOTALL | re.VERBOSE,
)
# 384 is a multiple of 3, because digits are encoded in threes, and of MAX_TOKEN_BYTES, so the longest tokens stay
# whole.
# The two halves of a surrogate pair stay together.
_PART_OF_RUN = re.compile(r"[\x00-\x7f]{384}|.{1,48}[\udc00-\udfff]?", re.DOTALL)

# Each kind of byte, and the length of the longest token that holds one.
_LONGEST_TOKEN = {b"0": 3, b"a": 26, b"^": 61, b".": MAX_TOKEN_BYTES, b" ": MAX_TOKEN_BYTES, b"\n": MAX_TOKEN_BYTES}
_KINDS = (("0", string.digits), ("a", string.ascii_letters), (".", string.punctuation), (" ", " \t"))
_KIND_OF_BYTE = bytes(
    ord(next((kind for kind, members in _KINDS if chr(byte) in members), "\n" if byte < 128 else "^"))
    for byte in range(256)
)
_COUNTING_WINDOW = 65536


def text_encoder(encoding: Any) -> Callable[[str], list[int]]:
    """Return a function that encodes text as ordinary tokens, never as special ones. openai-harmony turns half a
    surrogate pair into U+FFFD.
    """

    @functools.lru_cache(_REMEMBERED)
    def encode_part(part: str) -> "array[int]":
        return array("I", encoding.encode(part, disallowed_special=()))

    def encode(text: str) -> list[int]:
        is_wide = not text.isascii() and size_in_bytes(text) > 1.5 * len(text)
        window = _WIDE_WINDOW if is_wide else _WINDOW
        split = functools.lru_cache(256)(_leading_parts) if len(text) > 64 * _WINDOW else _leading_parts
        tokens, start = array("I"), 0
        while len(text) - start > window:
            for part in split(text[start : start + window]):
                tokens += encode_part(part)
                start += len(part)
        return (tokens + encode_part(text[start:])).tolist()

    return encode


def size_in_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="ignore"))


def _leading_parts(window: str) -> list[str]:
    if words := _UP_TO_LAST_SPLIT.match(window):
        return [words[0]]
    return _PART_OF_RUN.findall(window[:-1] if "\ud800" <= window[-1] <= "\udbff" else window)


def fewest_tokens(text: str) -> int:
    """A lower bound on the number of tokens in the text. It costs far less than encoding the text."""
    by_bytes, word_ends = 0.0, 0
    for start in range(0, len(text), _COUNTING_WINDOW):
        kinds = text[start : start + _COUNTING_WINDOW].encode(errors="ignore").translate(_KIND_OF_BYTE)
        by_bytes += sum(kinds.count(kind) / longest for kind, longest in _LONGEST_TOKEN.items())
        word_ends += kinds.count(b"a ") + kinds.count(b"0 ") + kinds.count(b". ")  # no token spans a word's end
    return max(int(by_bytes), word_ends)
