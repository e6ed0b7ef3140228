"""Tells fragments of a damaged header from the start of a message's body, so that no fragment becomes content."""

import re

from .header import (
    ANALYSIS,
    CHANNEL_CHAR,
    CONSTRAIN_CHAR,
    FINAL,
    HEADER_WORDS,
    MAX_JUNK,
    Header,
    has_part_of_address,
    is_header_word,
)
from .tools import ToolSet

_MAX_LENGTH = 256  # characters; longer text is never taken for a header fragment
_MAX_JUNK_LENGTH = 64
_WORD_STARTS = (*HEADER_WORDS, "to=", "functions.")
_LAST_WORD = re.compile(rf"(?:[{CHANNEL_CHAR}{CONSTRAIN_CHAR}]|^(?:assistant)?)(\w*)$")
# A header's words, and the tokens that they split into.
_FRAGMENT = re.compile("|".join((*HEADER_WORDS, "comment", "ary", "functions", r"\bto\b")))
_SENTENCE = re.compile(r"^\s*[A-Z]\w*\W+\w|^\s*[^\W\da-z_].*[.!?:…。]\s*$")


def may_continue_header(header: Header, body: str, *, allows_junk: bool = True) -> bool:
    """Whether the body so far could be the rest of a header that a stray <|message|> cut in two.

    No junk word is allowed after a regular analysis or final header, so that such text can stream from its first word.
    """
    is_sound_prose = header.regular and header.channel in (ANALYSIS, FINAL) and not header.has_recipient
    if "{" in body or len(header.text) > _MAX_LENGTH:
        return False
    return _has_little_junk(body, MAX_JUNK if allows_junk and not is_sound_prose else 0)


def completes_header_word(header: Header, body: str) -> bool:
    """Whether the body completes the header's last word, as in `<|channel|><|message|>final`."""
    cut = _LAST_WORD.search(header.text) if len(header.text) <= _MAX_LENGTH else None
    return cut is not None and any(
        len(cut[1]) < len(word) and (cut[1] + body).startswith(word) for word in HEADER_WORDS
    )


def is_header_fragment(body: str, offered: ToolSet) -> bool:
    """Whether the body, up to its first brace, is a piece of a header and not content.

    Such a piece has only header words, or part of a recipient among a few other words.
    """
    head = body.partition("{")[0]
    if not head.strip() or not _has_little_junk(head, MAX_JUNK):
        return False
    if "=functions" in head or (_FRAGMENT.search(head) and not re.search(r"\w", _FRAGMENT.sub("", head))):
        return True
    return not _SENTENCE.search(head) and ("to=" in head or has_part_of_address(head, offered))


def is_junk(body: str, *, allows_any_words: bool) -> bool:
    """Whether the body of a message with no <|message|> is only a few words that make no sentence.

    Unless `allows_any_words` is set, any such words must include a header word, or part of one.
    """
    words = " ".join(re.findall(r"\w+", body))
    if not _has_little_junk(words, MAX_JUNK) or _SENTENCE.search(body):
        return False
    return allows_any_words or _has_little_junk(words, 0) or bool(_FRAGMENT.search(body))


def _has_little_junk(text: str, limit: int) -> bool:
    """Whether the text is short, and at most `limit` of its words are not header words.

    The last word is not counted if it may be the start of a header word.
    """
    if len(text) > _MAX_LENGTH:
        return False
    words = text.split()
    if words and not text[-1].isspace() and any(known.startswith(words[-1]) for known in _WORD_STARTS):
        del words[-1]
    junk = [word for word in words if not is_header_word(word)]
    return len(junk) <= limit and sum(map(len, junk)) <= _MAX_JUNK_LENGTH
