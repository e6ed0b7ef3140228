"""Tells a framing token that the model quotes as text from a real one, which a header follows."""

import re
from collections.abc import Sequence

from .tokens import CALL, CHANNEL, CONSTRAIN, END, FIRST_SPECIAL, MESSAGE, START, STOP_TOKENS, Vocabulary, is_ordinary

FRAMING = frozenset({START, END, CHANNEL, CONSTRAIN, MESSAGE, FIRST_SPECIAL})
FILLER = " \t\r\n.,;:!?-…"
_MAX_HELD = 32

# Lone surrogates stand for special tokens: decoded text never holds one.
_CHARS = {START: "\ud800", END: "\ud801", CHANNEL: "\ud802", CONSTRAIN: "\ud803", MESSAGE: "\ud804"}
_S, _E, _C, _K, _M = _CHARS.values()
_OTHER = "\ud805"
_WORDS = ("assistant", "user", "system", "developer", "tool", "analysis", "commentary", "final", "json", "code")
_ADDRESSES = ("to=", "functions.")
_CLOSE = f"{_E}[{re.escape(FILLER)}]*"
_HEADER = re.compile(
    rf"{_CLOSE}(?:{_S}\s*(?:assistant|{_C})|{_C}(?:analysis|commentary|final))"
    rf"|(?:{_CLOSE})?[{_S}{_C}](?:[\w ][^{_S}{_E}{_M}]*|[{_C}{_K}][^{_S}{_E}{_M}]*)?{_M}"
)
_SEPARATOR = re.compile(r"[\s\ud800-\ud805]")
_VISIBLE = re.compile(r"[^\s!\ud800-\ud805]")


def is_quoted(
    held: Sequence[int], vocabulary: Vocabulary, *, is_last: bool = False, is_free_form: bool = False
) -> bool | None:
    """Whether the first token of `held`, a framing token, is quoted text.

    The tokens after it are the evidence. Returns None if more of them are needed.
    """
    text = "".join(
        vocabulary.bytes_of(token).decode(errors="replace") if is_ordinary(token) else _CHARS.get(token, _OTHER)
        for token in held
    )
    if header := _HEADER.search(text):
        return bool(_VISIBLE.search(text, 0, header.start()))
    *whole, last = (word.strip(FILLER) for word in _SEPARATOR.split(text))
    may_be_header = all(not word or word in _WORDS or word.startswith(_ADDRESSES) for word in whole) and (
        last.startswith(_ADDRESSES) or any(word.startswith(last) for word in (*_WORDS, *_ADDRESSES))
    )
    if not may_be_header or (is_free_form and held[-1] == CALL):
        return True
    if is_last or held[-1] in STOP_TOKENS or len(held) > _MAX_HELD:
        return bool(_VISIBLE.search(text)) and not text.startswith((_E + _S, _E + _C))
    return None
