"""Judges a message that has ended: what it is, and what was wrong with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import doubts, header_fragments, json_text
from .events import Doubt, Kind
from .faults import Fault
from .header import ANALYSIS, COMMENTARY, FINAL, Author, Header, has_part_of_address
from .message import OpenMessage
from .quoting import FILLER
from .tokens import CALL, END, RETURN, START, STOP_TOKENS
from .tools import Tool, ToolSet


@dataclass
class TurnState:
    """What the request allows, and what the turn has done before this message."""

    tools: ToolSet
    kinds: Mapping[str, Kind]  # the kind of text that each channel carries
    called: bool
    answered: bool
    legacy: bool = False  # see TurnOptions.legacy
    has_dropped_message: bool = False
    stopped: bool = False  # a stop token has been read

    @property
    def owes_call(self) -> bool:
        return self.tools.required and not self.called

    @property
    def allows_no_more_calls(self) -> bool:
        return self.called and not self.tools.parallel


class Verdict(NamedTuple):
    faults: Sequence[Fault] = ()
    kind: Kind | None = None  # None if there is nothing to keep
    text: str = ""
    tool: str = ""
    began_call: bool = True
    unknown_tool: str = ""
    is_finished_call: bool = False  # the call ended properly, and only its JSON is invalid
    doubts: Sequence[Doubt] = ()
    stops_at_remark: bool = False


def judge(message: OpenMessage, ending: int | None, turn: TurnState) -> Verdict:
    """Decide what an ended message is, and find its faults.

    `ending` is the token that ended it: START if <|end|> was missing, or None if the stop token was stripped.
    """
    may_end_in_call = ending == CALL or (ending is None and (turn.legacy or not message.is_between_messages))
    header, body = message.split(turn.tools, ends_in_call=may_end_in_call)
    if message.only_mentions_tool(header) and not (may_end_in_call or turn.legacy or turn.stopped):
        if message.is_between_messages and ending in (END, START):
            return Verdict([Fault.STRAY_TOKENS])
        header, body = message.split(turn.tools, ends_in_call=False, as_prose=True)
        if header.has_recipient:
            return Verdict([Fault.MISSING_RECIPIENT], began_call=False)
    if ending is None:
        ending = CALL if header.has_recipient or (header.tools and header.channel != FINAL) else RETURN
    may_be_call = header.author is Author.TOOL_NAME and ending == CALL and not turn.stopped
    if header.author is not Author.ASSISTANT and not may_be_call:
        return Verdict([Fault.TEXT_AFTER_STOP if turn.stopped else Fault.FOREIGN_ROLE])
    if not (header.has_recipient or (ending == CALL and header.channel != FINAL)):
        return Verdict([Fault.TEXT_AFTER_STOP]) if turn.stopped else _prose(message, header, body, ending, turn)
    if turn.stopped and not (message.started and header.text.lstrip().startswith("assistant")):
        return Verdict([Fault.TEXT_AFTER_STOP])
    if (turn.called or turn.answered) and not _began_call(header, body):
        return Verdict([Fault.TEXT_AFTER_STOP if turn.stopped else Fault.STRAY_TOKENS])
    if turn.allows_no_more_calls:
        return Verdict([Fault.EXTRA_CALL])
    verdict = _call(message, header, body, ending, turn)
    # Past the stop token (ignore_eos) the model rambles. A damaged call there counts only after a real call.
    if not verdict.kind and turn.stopped and not (turn.called and header.has_recipient):
        return Verdict([Fault.TEXT_AFTER_STOP])
    if not (verdict.kind or turn.legacy) and _may_be_rest_of_prose(message, header, ending):
        return Verdict([Fault.MISSING_RECIPIENT], began_call=False)  # the resume must not force a call
    return verdict


def judge_cut(message: OpenMessage, turn: TurnState) -> Verdict:
    """Judge a held message that `max_tokens` cut off. It is kept, unless it could be part of a header or a call."""
    header, body = message.split(turn.tools, ends_in_call=True)
    is_prose = header.author is Author.ASSISTANT and not (turn.stopped or header.has_recipient or header.tools)
    too_short = len(body.split(maxsplit=1)) < (1 if message.header else 2)
    may_be_call = _may_be_nameless_call(header, body, turn.tools) or _is_header_fragment(message, header, body, turn)
    if not is_prose or too_short or may_be_call:
        return Verdict()
    faults = {Fault.MISSING_MESSAGE_TOKEN: not message.header, Fault.UNUSABLE_CHANNEL: header.channel is None}
    return Verdict(_those_found(faults), turn.kinds[header.channel or ANALYSIS], body)


def recipient_fault(header: Header, offered: ToolSet) -> Fault | None:
    if not offered:
        return Fault.CALL_NOT_ALLOWED
    if len(header.tools) + len(header.other_names) > 1:
        return Fault.AMBIGUOUS_RECIPIENT
    if not header.tools:
        return Fault.UNKNOWN_TOOL if header.unknown_tool else Fault.MISSING_RECIPIENT
    return Fault.CALL_REQUIRED if offered.named and offered.named not in header.tools else None


def _may_be_nameless_call(header: Header, body: str, offered: ToolSet) -> bool:
    held = header.has_content_type or body.lstrip().startswith("{")
    return bool(offered) and header.channel == COMMENTARY and held


def _began_call(header: Header, body: str) -> bool:
    """Whether the message plainly began a call. <|call|> alone is no proof, since it may be the wrong token."""
    has_name = header.has_recipient or bool(header.tools) or "=functions" in body
    return has_name or header.has_content_type or body.lstrip().startswith("{")


def _may_be_rest_of_prose(message: OpenMessage, header: Header, ending: int) -> bool:
    has_role = message.first or header.text.lstrip().startswith("assistant")
    is_where_prose_is = header.channel != COMMENTARY if header.channel else not has_role
    return is_where_prose_is and doubts.may_be_prose(message, header, ending)


def _is_garbled(message: OpenMessage) -> bool:
    return message.garbled or (message.header is not None and message.header.holds_arguments)


def _is_header_fragment(message: OpenMessage, header: Header, body: str, turn: TurnState) -> bool:
    if header.channel in (ANALYSIS, FINAL):
        return False
    if message.garbled and has_part_of_address(body, turn.tools):  # a header, mixed with stray special tokens
        return True
    may_be_junk = not (message.header or '{"' in body or (not header.channel and json_text.is_json(body)))
    is_junk = may_be_junk and header_fragments.is_junk(body, allows_any_words=header.channel == COMMENTARY)
    return is_junk or header_fragments.is_header_fragment(body, turn.tools)


def _call(message: OpenMessage, header: Header, body: str, ending: int, turn: TurnState) -> Verdict:
    if fault := recipient_fault(header, turn.tools):
        is_sound_prose = header.regular and message.header and not (turn.legacy or body.lstrip().startswith("{"))
        began_call = _began_call(header, "" if is_sound_prose else body)  # prose may mention a recipient
        return Verdict([fault], began_call=began_call, unknown_tool=header.unknown_tool)
    (name,) = header.tools
    arguments, faults = _arguments(turn.tools[name], message, body, ending)
    if arguments is None:
        ends_at_name = not (message.header or header.has_content_type)
        if ends_at_name and turn.tools.starts_another(name):
            return Verdict([Fault.MISSING_RECIPIENT])  # the name may be the start of a longer tool's name
        is_finished = ending in STOP_TOKENS and message.header is not None and not _is_garbled(message)
        return Verdict(faults, None, body, name, is_finished_call=is_finished and Fault.INVALID_ARGUMENTS in faults)
    # A healthy model often calls on analysis, but has not been seen to open a turn with a recipient there.
    opens_with_recipient = message.first and header.text.startswith(" to=")
    is_usual_channel = header.channel == COMMENTARY or (header.channel == ANALYSIS and not opens_with_recipient)
    of_header = {
        Fault.IRREGULAR_HEADER: not header.regular,
        Fault.WRONG_CHANNEL: not (is_usual_channel or turn.tools[name].built_in),
        Fault.CALL_AFTER_STOP: turn.stopped,
    }
    faults += [*_framing(message, ending, CALL), *_those_found(of_header)]
    found = list(doubts.of_call(message, header, body, ending, turn.tools[name]))
    return Verdict(faults, Kind.CALL, arguments, name, doubts=found)


def _arguments(tool: Tool, message: OpenMessage, body: str, ending: int) -> tuple[str | None, list[Fault]]:
    if not body.strip():
        # A message that merely broke off says nothing about what its body would have been.
        meant_empty = ending == CALL and message.header is not None and '":' not in message.header.text
        if tool.takes_text or tool.parameters.get("required") or not meant_empty:
            return None, [Fault.MISSING_ARGUMENTS]
        return "{}", [Fault.EMPTY_ARGUMENTS]
    if not message.header and ending != CALL and body.strip() == "{}":  # the `{}` may be junk in the header
        return None, [Fault.MISSING_ARGUMENTS]
    arguments = body if tool.takes_text else json_text.arguments_in(body)
    if arguments is None or _is_garbled(message):
        return None, [Fault.INVALID_ARGUMENTS]
    return arguments, [] if arguments == body else [Fault.TRAILING_BRACKETS]


def _prose(message: OpenMessage, header: Header, body: str, ending: int, turn: TurnState) -> Verdict:
    is_filler = not (message.header or header.channel or body.strip(FILLER))
    if message.is_between_messages and (is_filler or ending == START or turn.answered):
        return Verdict([Fault.STRAY_TOKENS])
    if is_filler or not body.strip():
        return Verdict([Fault.EMPTY_MESSAGE])
    if _is_header_fragment(message, header, body, turn):
        # Prose that mentions a tool can look like a header fragment, so the resume forces no call.
        fault = Fault.MISSING_RECIPIENT if turn.tools and "{" in body else Fault.EMPTY_MESSAGE
        return Verdict([fault], began_call=turn.legacy)
    is_loose_json = _may_be_nameless_call(header, body, turn.tools) and json_text.resembles_json(body)
    if is_loose_json and (header.has_content_type or ending != RETURN):
        return Verdict([Fault.MISSING_RECIPIENT], began_call=header.has_content_type)
    if turn.tools and turn.has_dropped_message and not header.channel and body.lstrip().startswith("{"):
        return Verdict([Fault.MISSING_RECIPIENT], began_call=False)  # the dropped message may have been the header
    ends_as_answer = ending == RETURN if header.channel == COMMENTARY else ending in STOP_TOKENS and not header.channel
    kind = Kind.ANSWER if ends_as_answer else turn.kinds[header.channel or ANALYSIS]
    of_channel = {Fault.UNUSABLE_CHANNEL: not header.channel, Fault.WRONG_CHANNEL: ends_as_answer and header.channel}
    faults = [*_those_found(of_channel), *_framing(message, ending, END, RETURN)]
    if kind is Kind.ANSWER and turn.owes_call:
        return Verdict([*faults, Fault.CALL_REQUIRED])
    is_remark = turn.kinds.get(header.channel or "") is Kind.PREAMBLE and not json_text.resembles_json(body)
    if ends_as_answer and is_remark and turn.tools and not (turn.called or turn.answered or turn.legacy):
        return Verdict(faults, Kind.PREAMBLE, body, stops_at_remark=True)
    is_quoting_answer = kind is Kind.ANSWER and message.first_quoted
    found = [doubts.of_quotation(message.first_quoted, kind)] if is_quoting_answer else []
    return Verdict(faults, kind, body, doubts=found)


def _framing(message: OpenMessage, ending: int, *expected: int) -> list[Fault]:
    wrong_ending = Fault.MISSING_END if ending == START else Fault.WRONG_TERMINATOR
    return _those_found({Fault.MISSING_MESSAGE_TOKEN: not message.header, wrong_ending: ending not in expected})


def _those_found(faults: Mapping[Fault, object]) -> list[Fault]:
    return [fault for fault, is_found in faults.items() if is_found]
