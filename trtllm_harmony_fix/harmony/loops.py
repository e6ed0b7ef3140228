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
    if brace and (json := JsonPrefix()).extend(brace + rest) and json.is_open:
        return True
    header, _ = message.split(tools, ends_in_call=False)
    has_words = not all(map(is_header_word, re.findall(r"\w[\w=.]*", phrase)))
    return header.channel == FINAL and not header.has_recipient and has_words
