"""Tells the debris of a damaged header from the start of a message's body, so that none of it becomes content."""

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

_MAX_LENGTH = 256  # characters of debris
_MAX_JUNK_LENGTH = 64
_WORD_STARTS = (*HEADER_WORDS, "to=", "functions.")
_LAST_WORD = re.compile(rf"(?:[{CHANNEL_CHAR}{CONSTRAIN_CHAR}]|^(?:assistant)?)(\w*)$")
_FRAGMENT = re.compile("|".join((*HEADER_WORDS, "comment", "ary", "functions", r"\bto\b")))  # the tokens of a header
_SENTENCE = re.compile(r"^\s*[A-Z]\w*\W+\w|^\s*[^\W\da-z_].*[.!?:…。]\s*$")


def may_continue_header(header: Header, body: str, *, allows_junk: bool = True) -> bool:
    """The body so far could be the rest of the header. Sound reasoning or an answer is told by its first word."""
    is_sound_prose = header.regular and header.channel in (ANALYSIS, FINAL) and not header.has_recipient
    if "{" in body or len(header.text) > _MAX_LENGTH:
        return False
    return _has_little_junk(body, MAX_JUNK if allows_junk and not is_sound_prose else 0)


def completes_header_word(header: Header, body: str) -> bool:
    """As in `<|channel|><|message|>final`, where <|message|> came a word too early."""
    cut = _LAST_WORD.search(header.text) if len(header.text) <= _MAX_LENGTH else None
    return cut is not None and any(
        len(cut[1]) < len(word) and (cut[1] + body).startswith(word) for word in HEADER_WORDS
    )


def is_header_fragment(body: str, offered: ToolSet) -> bool:
    """Before any brace, it has only a header's words, or a few others and part of a recipient."""
    head = body.partition("{")[0]
    if not head.strip() or not _has_little_junk(head, MAX_JUNK):
        return False
    if "=functions" in head or (_FRAGMENT.search(head) and not re.search(r"\w", _FRAGMENT.sub("", head))):
        return True
    return not _SENTENCE.search(head) and ("to=" in head or has_part_of_address(head, offered))


def is_junk(body: str, *, allows_any_words: bool) -> bool:
    """Where <|message|> is missing: a few words that make no sentence. Unless `allows_any_words`, one is a header's."""
    words = " ".join(re.findall(r"\w+", body))
    if not _has_little_junk(words, MAX_JUNK) or _SENTENCE.search(body):
        return False
    return allows_any_words or _has_little_junk(words, 0) or bool(_FRAGMENT.search(body))


def _has_little_junk(text: str, limit: int) -> bool:
    """Its last word may be unfinished."""
    if len(text) > _MAX_LENGTH:
        return False
    words = text.split()
    if words and not text[-1].isspace() and any(known.startswith(words[-1]) for known in _WORD_STARTS):
        del words[-1]
    junk = [word for word in words if not is_header_word(word)]
    return len(junk) <= limit and sum(map(len, junk)) <= _MAX_JUNK_LENGTH
