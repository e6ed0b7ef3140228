"""Finds the calls and answers whose meaning damage may have changed, so that the model can be asked again.

Damage to a header alone raises no doubt, because it cannot change what a tool does.
"""

from collections.abc import Iterator

from . import json_text
from .events import Doubt, Kind
from .faults import Fault
from .header import Header
from .message import OpenMessage
from .tokens import CALL, CHANNEL, CONSTRAIN, MARKERS
from .tools import Tool

AT_A_REMARK = Doubt(Fault.WRONG_CHANNEL)
_WRAPPER_OPENING = 16  # characters at the start of a body in which to look for the parameter's name


def of_quotation(marker: str, kind: Kind) -> Doubt:
    return Doubt(Fault.QUOTED_TOKEN, marker, kind)


def may_be_prose(message: OpenMessage, header: Header, ending: int) -> bool:
    """Whether the message looks like a call only by its words, with no <|message|>, <|call|> or regular header.

    Reasoning that a stray token has cut in two may hold the same words.
    """
    return not (message.header or ending == CALL or header.regular)


def of_call(message: OpenMessage, header: Header, body: str, ending: int, tool: Tool) -> Iterator[Doubt]:
    """Yield each reason to doubt a call that could be read. `body` is the text after its header."""
    if may_be_prose(message, header, ending):
        yield Doubt(Fault.MISSING_MESSAGE_TOKEN, tool.name)
    in_header = () if message.header else (MARKERS[CHANNEL], MARKERS[CONSTRAIN])
    if marker := message.first_quoted or next((marker for marker in in_header if marker in body), ""):
        yield of_quotation(marker, Kind.CALL)
    if message.interrupted or (tool.takes_text and message.has_stray):
        yield Doubt(Fault.STRAY_TOKENS, kind=Kind.CALL)
    if tool.takes_text:
        yield from _of_free_form(message, body, ending, tool)
    elif not body.strip():
        if tool.has_parameters:
            yield Doubt(Fault.EMPTY_ARGUMENTS, kind=Kind.CALL)
    elif cut := body.removeprefix(json_text.arguments_in(body) or body).strip():
        yield Doubt(Fault.TRAILING_BRACKETS, cut, Kind.CALL)


def _of_free_form(message: OpenMessage, body: str, ending: int, tool: Tool) -> Iterator[Doubt]:
    """Yield the doubts about a free-form call, where only the framing tokens show where the text starts and ends."""
    if not message.header:
        yield Doubt(Fault.MISSING_MESSAGE_TOKEN, kind=Kind.CALL)
    if ending != CALL:
        yield Doubt(Fault.WRONG_TERMINATOR, MARKERS[ending], Kind.CALL)
    if _is_broken_wrapper(body.strip(), tool):
        yield Doubt(Fault.BROKEN_WRAPPER, kind=Kind.CALL)


def _is_broken_wrapper(body: str, tool: Tool) -> bool:
    """Whether the body of a free-form call looks like broken JSON around the text.

    The prompt shows a free-form tool as a function of one string, so the model may wrap its text in JSON.
    """
    signs = [
        body.startswith("{"),
        any(name in body[:_WRAPPER_OPENING] for name in tool.parameters.get("required", ())),
        body.endswith('"}') and "\n" not in body,
    ]
    return sum(signs) >= 2 and not json_text.is_json(body)
