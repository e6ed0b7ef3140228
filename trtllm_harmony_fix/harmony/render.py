"""Writes messages as the model writes them, each to follow a `<|start|>assistant`."""

import re
from collections.abc import Iterable, Sequence

from .events import Kind, Segment
from .tokens import CHANNEL, CONSTRAIN, END, MESSAGE, START, Vocabulary
from .tools import Tool, ToolSet

Parts = Sequence[int | str]  # special token ids, and text

ASSISTANT: Parts = (START, "assistant")
NEW_MESSAGE: Parts = ()
ANY_COMMENTARY: Parts = (CHANNEL, "commentary")
ANY_FUNCTION: Parts = (CHANNEL, "commentary to=functions")  # the dot is part of the next token, as in ".get"
HEADERS: dict[Kind, Parts] = {
    Kind.REASONING: (CHANNEL, "analysis", MESSAGE),
    Kind.PREAMBLE: (CHANNEL, "commentary", MESSAGE),
    Kind.ANSWER: (CHANNEL, "final", MESSAGE),
}
_EXCLAMATION_RUN = re.compile("!{3,}")


def call_header(tool: Tool) -> Parts:
    address = f"{'analysis' if tool.built_in else 'commentary'} to={tool.recipient}"
    return (CHANNEL, address, MESSAGE) if tool.takes_text else (CHANNEL, address + " ", CONSTRAIN, "json", MESSAGE)


def header_of(segment: Segment, tools: ToolSet) -> Parts:
    return call_header(tools[segment.tool]) if segment.kind is Kind.CALL else HEADERS[segment.kind]


def opened(segment: Segment, tools: ToolSet) -> Parts:
    """The segment as a message that has no end yet, for the model to go on with."""
    is_models_prose = segment.tokens and segment.kind is not Kind.CALL
    # A run of "!" left in the prompt seeds the next loop.
    return (*header_of(segment, tools), _EXCLAMATION_RUN.sub("!", segment.text) if is_models_prose else segment.text)


def closed(segments: Iterable[Segment], tools: ToolSet) -> Parts:
    """The segments as whole messages, and the start of the next one."""
    return [part for segment in segments for part in (*opened(segment, tools), END, *ASSISTANT)]


def reasoning_messages(parts: Parts) -> list[range]:
    """The indexes of each whole message of reasoning among the parts."""
    opening = (*ASSISTANT, *HEADERS[Kind.REASONING])
    starts = (i for i, part in enumerate(parts) if part == START and tuple(parts[i : i + len(opening)]) == opening)
    return [range(start, parts.index(END, start) + 1) for start in starts]


def tokens(parts: Parts, vocabulary: Vocabulary) -> list[int]:
    encoded: list[int] = []
    for part in parts:
        encoded += (part,) if isinstance(part, int) else vocabulary.encode(part)
    return encoded
