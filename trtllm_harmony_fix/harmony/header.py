"""Reads a message header as a bag of fields: order, repeats and junk words do not matter."""

import bisect
import enum
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import json_text
from .tokens import CHANNEL, CONSTRAIN, MARKERS
from .tools import ToolSet

# A header is one string, with lone surrogates for its special tokens: decoded text never holds one.
CHANNEL_CHAR, CONSTRAIN_CHAR = "\ud800", "\ud801"
ANALYSIS, COMMENTARY, FINAL = "analysis", "commentary", "final"
HEADER_WORDS = ("assistant", ANALYSIS, COMMENTARY, FINAL, "json", "code")
MAX_JUNK = 3  # unknown words allowed in a header; text with more is prose

_SPECIAL_CHARS = CHANNEL_CHAR + CONSTRAIN_CHAR
_CHANNELS = f"{ANALYSIS}|{COMMENTARY}|{FINAL}"
_WORD = re.compile(rf"[^\s{_SPECIAL_CHARS}]*")
_NEXT_WORD = re.compile(rf"[^\s{_SPECIAL_CHARS}]+")
_KNOWN_WORD = re.compile("|".join(HEADER_WORDS))
_ONLY_KNOWN_WORDS = re.compile(rf"(?:\s*(?:{_KNOWN_WORD.pattern}))+\s*")
_ADDRESS = re.compile(r"(?:to=+)+(?:functions\.)*|=?(?:functions\.)+|=functions\b")
_FUNCTION_ADDRESS = re.compile(r"to=functions|functions\.\w")
_HEADER_SIGN = re.compile(rf"[{_SPECIAL_CHARS}]|{_FUNCTION_ADDRESS.pattern}")
_NAME = re.compile(r"[.:/-]*\w[\w.:/-]*")
# "code" also ends ordinary words (zip, zipcode), so it is a glued content type only where no other follows.
_NAME_END = re.compile(rf"(?:json|code(?!\s*(?:json|{CONSTRAIN_CHAR})))?(?![^\s{_SPECIAL_CHARS}])")
_AUTHOR = re.compile(rf"\s*(?P<name>[^\s{_SPECIAL_CHARS}]+)(?P<reply>\s+to=assistant\b)?")
_REGULAR = re.compile(
    rf"assistant(?: to=(?P<early>{_NEXT_WORD.pattern}))?{CHANNEL_CHAR}(?:{_CHANNELS})"
    rf"(?(early)|(?: to=(?P<late>{_NEXT_WORD.pattern}))?)"
    rf"(?: ?{CONSTRAIN_CHAR} ?[\w.-]+| json| code)?"
)
_AFTER_SIGN = re.compile(r"[.=]([\w-]+)")
_THEN_JSON = r"(?=\s*(?:[{\[]|$))"
_LEADING_WORDS = re.compile(
    rf"(\s*assistant)?(\s*(?:{_CHANNELS}))?({_CHANNELS})?(\s*to=assistant)?(\s*(?:json|code){_THEN_JSON})?",
)
_LEADING_TYPE = re.compile(rf"(\s*(?:json|code|{_CHANNELS}|[\w-]+{_THEN_JSON}))?")


class Author(enum.Enum):
    ASSISTANT = enum.auto()
    TOOL_NAME = enum.auto()  # a tool's result, or a call that lost "assistant to="
    OTHER = enum.auto()


@dataclass(frozen=True)
class Header:
    text: str
    author: Author
    channel: str | None
    has_recipient: bool
    has_content_type: bool
    tools: frozenset[str]  # the offered tools that the header names
    other_names: frozenset[str]  # recipients that are not offered tools
    regular: bool

    @property
    def holds_arguments(self) -> bool:
        """Whether JSON arguments have ended up in the header, as they do when <|message|> comes late."""
        return '":' in self.text.partition("to=")[2]

    @property
    def unknown_tool(self) -> str:
        """The name of a recipient that is not offered. Empty if there is none, or if it looks like damage."""
        return min(filter(_NAME.fullmatch, self.other_names), default="")


class _FieldKind(enum.Enum):
    KNOWN_WORD = enum.auto()
    CONTENT_TYPE = enum.auto()
    TOOL = enum.auto()
    OTHER_NAME = enum.auto()
    JUNK = enum.auto()


class _HeaderField(NamedTuple):
    kind: _FieldKind
    text: str
    start: int
    is_recipient: bool = False


def is_header_word(word: str) -> bool:
    return bool(_ONLY_KNOWN_WORDS.fullmatch(word) or _ADDRESS.search(word))


def has_part_of_address(text: str, offered: ToolSet) -> bool:
    return "functions" in text or any(name in offered.tools for name in _AFTER_SIGN.findall(text))


def read_header(text: str, offered: ToolSet, *, first: bool) -> Header:
    """Parse a header's text. `first` marks the turn's first message, whose role the prompt has already given."""
    fields = list(_fields(text, offered))
    words = {field.text for field in fields if field.kind is _FieldKind.KNOWN_WORD}
    tools = frozenset(field.text for field in fields if field.kind is _FieldKind.TOOL)
    decisive = words & {ANALYSIS, FINAL} or words & {COMMENTARY}
    regular = _REGULAR.fullmatch("assistant" + text if first else text)
    recipient = regular and (regular["early"] or regular["late"])
    return Header(
        text=text,
        author=Author.ASSISTANT if first else _author(text, offered),
        channel=decisive.pop() if len(decisive) == 1 else None,
        has_recipient=any(field.is_recipient for field in fields) or has_part_of_address(text, offered),
        has_content_type=CONSTRAIN_CHAR in text or bool(words & {"json", "code"}),
        tools=tools,
        other_names=frozenset(field.text for field in fields if field.kind is _FieldKind.OTHER_NAME and field.text),
        regular=bool(regular) and (not recipient or any(offered[name].recipient == recipient for name in tools)),
    )


def split_message(
    pieces: Sequence[str], offered: ToolSet, *, first: bool, started: bool, ends_in_call: bool, as_prose: bool
) -> tuple[Header, str]:
    """Find the header and body of a message that has no <|message|>. `pieces` holds its text, token by token."""
    text = "".join(pieces)
    before_brace = text[: _body_brace(text)]
    last_section = max(before_brace.rfind(char) for char in _SPECIAL_CHARS) + 1
    token_ends = list(itertools.accumulate(map(len, pieces), initial=0))
    if last_section or started:
        body_start = _after_leading_words(text, last_section, set(token_ends))
    else:
        body_start = len(text) if _ONLY_KNOWN_WORDS.fullmatch(text) else 0
    header = read_header(text[:body_start], offered, first=first)

    # One odd character just before the arguments stands where <|message|> should.
    call_header = re.sub(r"[^\w\s]$", "", before_brace) if before_brace != text else text
    fields = [field for field in _fields(call_header, offered) if field.start >= last_section]
    recipient = None if header.has_recipient else _recipient_among(fields, text, header, ends_in_call=ends_in_call)
    if not as_prose and (header.has_recipient or recipient or (ends_in_call and header.tools)):
        header = read_header(call_header, offered, first=first)
        junk = (field.start for field in fields if field.kind is _FieldKind.JUNK)
        junk_start = next((start for start in junk if not recipient or start > recipient.start), len(before_brace))
        takes_text = any(offered[name].takes_text for name in header.tools)
        # With no brace, or a quote before it, the junk is the arguments, and must not pass for an empty body.
        keeps_junk = takes_text or before_brace == text or '"' in before_brace[junk_start:]
        body_start = junk_start if keeps_junk else len(before_brace)
    elif not header.channel and (channel := _channel_after_junk(text, body_start, token_ends)):
        header = read_header(f"{text[: channel.start]} {channel.text}", offered, first=first)
        body_start = _after_leading_words(text, channel.start, set(token_ends))
    body = text[body_start:].replace(CHANNEL_CHAR, MARKERS[CHANNEL]).replace(CONSTRAIN_CHAR, MARKERS[CONSTRAIN])
    return header, body.lstrip(" ") if body_start > last_section else body


def _body_brace(text: str) -> int:
    """Where the first brace of the body is, or else the end. A brace before the header is only junk."""
    brace = text.find("{")
    if brace >= 0 and not _ADDRESS.search(text, 0, brace) and not json_text.is_json(text[brace:]):
        is_prose = any(CHANNEL_CHAR + channel in text[:brace] for channel in (ANALYSIS, FINAL))
        if sign := (_FUNCTION_ADDRESS if is_prose else _HEADER_SIGN).search(text, brace):
            brace = text.find("{", sign.end())
    return len(text) if brace < 0 else brace


def _recipient_among(
    fields: Sequence[_HeaderField], text: str, header: Header, *, ends_in_call: bool
) -> _HeaderField | None:
    """Find the field that addresses a call in a message with no <|message|>, or return None.

    Junk may come before the recipient. But prose may mention a recipient too, so after junk there must be other signs
    of a call.
    """
    words = [field for field in fields if field.kind not in (_FieldKind.KNOWN_WORD, _FieldKind.CONTENT_TYPE)]
    if words and (words[0].is_recipient or (ends_in_call and words[0].kind is _FieldKind.TOOL)):
        return words[0]
    for junk, field in enumerate(words):
        if field.is_recipient and (field.kind is _FieldKind.TOOL or _FUNCTION_ADDRESS.match(text, field.start)):
            brace = text.find("{", field.start)
            has_arguments = len(words) - junk - 1 <= MAX_JUNK and brace >= 0 and json_text.arguments_in(text[brace:])
            signs = [junk <= MAX_JUNK, bool(has_arguments), header.channel not in (ANALYSIS, FINAL)]
            return field if ends_in_call or sum(signs) >= 2 else None
    return None


def _channel_after_junk(text: str, start: int, token_ends: Sequence[int]) -> _HeaderField | None:
    """Find `analysis` or `final` among the few tokens after `start`.

    As a channel name the token has no space in front, whereas the same word in prose has one.
    """
    first = bisect.bisect_left(token_ends, start)
    for begin, end in itertools.pairwise(token_ends[first : first + MAX_JUNK + 2]):
        if text[begin:end] in (ANALYSIS, FINAL):
            return _HeaderField(_FieldKind.KNOWN_WORD, text[begin:end], begin)
    return None


def _after_leading_words(text: str, start: int, token_ends: set[int]) -> int:
    pattern = _LEADING_TYPE if text[start - 1 : start] == CONSTRAIN_CHAR else _LEADING_WORDS
    words = pattern.match(text, start)
    assert words  # the pattern always matches, since every part of it is optional
    # A known word ends where a token does: "final" + "Yes" is a channel, "finally" is not.
    return max((end for _, end in words.regs[1:] if end in token_ends), default=start)


def _author(text: str, offered: ToolSet) -> Author:
    author = _AUTHOR.match(text)
    if not author or _KNOWN_WORD.fullmatch(author["name"]) or "to=" in author["name"]:
        return Author.ASSISTANT
    if author["reply"] or author["name"] in ("user", "system", "developer", "tool"):
        return Author.OTHER
    if author["name"].startswith("functions.") or author["name"] in offered.tools:
        return Author.TOOL_NAME
    return Author.ASSISTANT


def _fields(text: str, offered: ToolSet) -> Iterator[_HeaderField]:
    position = 0
    while word := _NEXT_WORD.search(text, position):
        start, position = word.span()
        if address := _ADDRESS.search(text, start, position):
            yield from _known_words(text[start : address.start()], start)
            name, position = _recipient(text, address, offered)
            yield from name
        elif _ONLY_KNOWN_WORDS.fullmatch(word[0]):
            yield from _known_words(word[0], start)
        elif text[start - 1 : start] == CONSTRAIN_CHAR and (content_type := _NAME.match(word[0])):
            yield _HeaderField(_FieldKind.CONTENT_TYPE, content_type[0], start)
            position = start + content_type.end()
        elif found := _offered_name(text, start, offered):
            yield _HeaderField(_FieldKind.TOOL, found[0], start)
            position = found[1]
        else:
            yield _HeaderField(_FieldKind.JUNK, word[0], start)


def _known_words(text: str, start: int) -> list[_HeaderField]:
    words = _KNOWN_WORD.findall(text) if _ONLY_KNOWN_WORDS.fullmatch(text) else []
    return [_HeaderField(_FieldKind.KNOWN_WORD, word, start) for word in words]


def _recipient(text: str, address: re.Match[str], offered: ToolSet) -> tuple[list[_HeaderField], int]:
    """Read the name after `to=` or `functions.`. Returns its fields, and the position at which it ends."""
    word = _WORD.match(text, address.end())
    assert word  # the pattern always matches, if only an empty word
    namespaced = address[0].endswith("functions.")
    if not namespaced and (known := _known_words(word[0], address.start())):
        return known, word.end()
    found = _offered_name(text, word.start(), offered)
    if namespaced and not found:  # the offered name may itself start with "functions."
        found = _offered_name(text, word.start() - len("functions."), offered)
    if namespaced and not found and offered.any_function and _NAME.fullmatch(word[0]):
        found = word[0], word.end()
    if found:
        return [_HeaderField(_FieldKind.TOOL, found[0], address.start(), is_recipient=True)], found[1]
    name = word[0] if word[0] != "functions" and re.search(r"\w", word[0]) else ""
    return [_HeaderField(_FieldKind.OTHER_NAME, name, address.start(), is_recipient=True)], word.end()


def _offered_name(text: str, start: int, offered: ToolSet) -> tuple[str, int] | None:
    for name in offered.longest_first:
        if text.startswith(name, start) and (end := _NAME_END.match(text, start + len(name))):
            return name, end.end()
    return None
