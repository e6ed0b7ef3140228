"""Tells a degenerate loop of tokens from text that is blank, or repeats itself, on purpose."""

import re

from . import json_text
from .header import FINAL, is_header_word
from .json_prefix import JsonPrefix
from .message import OpenMessage
from .tools import ToolSet

BANG_RUN = 32  # this many `!` tokens in a row are a loop
IDLE_RUN = 192  # this many tokens that say nothing, such as white space or headers, are a loop
LONGEST_HEADER = 32  # tokens; a longer message has begun its body, with or without <|message|>
_MIN_REPEATS = 3
_FIRST_LOOK = 256  # tokens of a call's body


def keeps_white_space(message: OpenMessage, tools: ToolSet, *, is_answer: bool) -> bool:
    """Whether the message so far ends inside free-form text or a JSON string, where white space is data."""
    if message.interrupted:
        return False
    text = message.text
    if message.tool and tools[message.tool].takes_text:
        return bool(text.strip())
    return json_text.skeleton(text if is_answer else text.partition("{")[2]).count('"') % 2 == 1


def repeated_phrase(message: OpenMessage) -> str:
    """The phrase that the message's last IDLE_RUN tokens repeat, or "" if they repeat none."""
    tail = message.pieces[-IDLE_RUN:]
    periods = range(1, IDLE_RUN // _MIN_REPEATS + 1) if len(tail) == IDLE_RUN else ()
    return next(("".join(tail[:n]) for n in periods if tail[n] == tail[0] and tail[n:] == tail[:-n]), "")


def is_in_body(message: OpenMessage, phrase: str, tools: ToolSet) -> bool:
    """Whether, in a message with no <|message|>, the phrase repeats in JSON or an answer and not in the header."""
    _, brace, rest = message.text.partition("{")
    if brace and _is_open_json(brace + rest):
        return True
    header, _ = message.split(tools, ends_in_call=False)
    has_words = not all(map(is_header_word, re.findall(r"\w[\w=.]*", phrase)))
    return header.channel == FINAL and not header.has_recipient and has_words


def next_look(body_length: int) -> int:
    """The next length of a call's body, in tokens, at which to look for a loop. It doubles, so the cost is linear."""
    return max(_FIRST_LOOK, 1 << body_length.bit_length())


def repeats_past_json(body: str) -> bool:
    """Whether the last quarter of a call's body repeats a phrase, outside any string, after its JSON ended or broke."""
    cut = len(body) * 3 // 4
    before, tail = body[:cut], body[cut:]
    if tail.find(tail[: len(tail) - len(tail) // _MIN_REPEATS], 1) < 0:
        return False
    return not _is_open_json(before) and json_text.skeleton(body).rstrip() != json_text.skeleton(before).rstrip()


def _is_open_json(text: str) -> bool:
    """Whether the text is the start of a JSON object that has neither ended nor broken."""
    json = JsonPrefix()
    return json.extend(text) and json.is_open
