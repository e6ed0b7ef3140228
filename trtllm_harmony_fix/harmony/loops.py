"""Tells a long run of tokens that cannot be saying anything from text that is blank or repeats on purpose."""

import re

from . import json_text
from .header import FINAL, is_header_word
from .json_prefix import JsonPrefix
from .message import OpenMessage
from .tools import ToolSet

BANG_RUN = 32  # tokens, as are the rest
IDLE_RUN = 192
LONGEST_HEADER = 32  # a message that is longer has begun its body, with or without <|message|>
_MIN_REPEATS = 3


def keeps_white_space(message: OpenMessage, tools: ToolSet, *, is_answer: bool) -> bool:
    """The message ends within free-form text or a JSON string, where white space is a value."""
    if message.interrupted:
        return False
    text = message.text
    if message.tool and tools[message.tool].takes_text:
        return bool(text.strip())
    return json_text.skeleton(text if is_answer else text.partition("{")[2]).count('"') % 2 == 1


def repeated_phrase(message: OpenMessage) -> str:
    """The phrase of which the message's last IDLE_RUN tokens consist, if there is one."""
    tail = message.pieces[-IDLE_RUN:]
    periods = range(1, IDLE_RUN // _MIN_REPEATS + 1) if len(tail) == IDLE_RUN else ()
    return next(("".join(tail[:n]) for n in periods if tail[n] == tail[0] and tail[n:] == tail[:-n]), "")


def is_in_body(message: OpenMessage, phrase: str, tools: ToolSet) -> bool:
    """The phrase repeats in JSON or in an answer whose <|message|> is missing, and so not in a header."""
    _, brace, rest = message.text.partition("{")
    if brace and (json := JsonPrefix()).extend(brace + rest) and json.is_open:
        return True
    header, _ = message.split(tools, ends_in_call=False)
    has_words = not all(map(is_header_word, re.findall(r"\w[\w=.]*", phrase)))
    return header.channel == FINAL and not header.has_recipient and has_words
