"""Judges an attempted call: whom it addresses, and whether its body is arguments."""

from . import json_text
from .faults import Fault
from .header import COMMENTARY, Header
from .message import Message
from .tokens import CALL, START
from .tools import Offer, Tool


def recipient_fault(header: Header, offer: Offer) -> Fault | None:
    if not offer:
        return Fault.CALL_NOT_ALLOWED
    if len(header.tools) + len(header.other_names) > 1:
        return Fault.AMBIGUOUS_RECIPIENT
    if not header.tools:
        return Fault.UNKNOWN_TOOL if header.names_unknown_tool else Fault.MISSING_RECIPIENT
    return Fault.CALL_REQUIRED if offer.named and offer.named not in header.tools else None


def may_be_nameless_call(header: Header, body: str, offer: Offer) -> bool:
    held = header.has_content_type or body.lstrip().startswith("{")
    return bool(offer) and header.channel == COMMENTARY and held


def read_arguments(tool: Tool, message: Message, body: str, ending: int) -> tuple[str | None, Fault | None]:
    """The arguments, if they have one reading, and any fault in them."""
    if not body.strip():
        # A header that merely broke off says nothing about what its body would have been.
        meant_empty = ending == CALL or (message.header is not None and ending != START)
        if tool.takes_text or tool.parameters.get("required") or not meant_empty:
            return None, Fault.MISSING_ARGUMENTS
        return "{}", Fault.EMPTY_ARGUMENTS
    arguments = body if tool.takes_text else json_text.arguments_in(body)
    if arguments is None or message.garbled:
        return None, Fault.INVALID_ARGUMENTS
    return arguments, None if arguments == body else Fault.TRAILING_BRACKETS
