"""Writes the good part of a turn back as sound Harmony, to follow the prompt's `<|start|>assistant`."""

import re
from collections.abc import Iterable, Sequence

from .tokens import CHANNEL, CONSTRAIN, END, MESSAGE, START, Vocabulary
from .tools import Offer, Tool
from .transcript import Kind, Passage

Parts = Sequence[int | str]  # special token ids, and text

BETWEEN_MESSAGES: Parts = (END, START, "assistant")
NEW_MESSAGE: Parts = ()
ANY_COMMENTARY: Parts = (CHANNEL, "commentary")
ANY_FUNCTION: Parts = (CHANNEL, "commentary to=functions")  # no dot: it belongs to the next token, as in ".get"
HEADERS: dict[Kind, Parts] = {
    Kind.REASONING: (CHANNEL, "analysis", MESSAGE),
    Kind.PREAMBLE: (CHANNEL, "commentary", MESSAGE),
    Kind.ANSWER: (CHANNEL, "final", MESSAGE),
}
_BANGS = re.compile("!{3,}")


def call_header(tool: Tool) -> Parts:
    address = f"{'analysis' if tool.built_in else 'commentary'} to={tool.recipient}"
    return (CHANNEL, address, MESSAGE) if tool.takes_text else (CHANNEL, address + " ", CONSTRAIN, "json", MESSAGE)


def opened(passage: Passage, offer: Offer) -> Parts:
    if passage.kind is Kind.CALL:
        return (*call_header(offer[passage.tool]), passage.text)
    return (*HEADERS[passage.kind], _BANGS.sub("!", passage.text))  # a run left in the prompt seeds the next loop


def closed(passages: Iterable[Passage], offer: Offer) -> Parts:
    return [part for passage in passages for part in (*opened(passage, offer), *BETWEEN_MESSAGES)]


def tokens(parts: Parts, vocabulary: Vocabulary) -> list[int]:
    return [token for part in parts for token in ([part] if isinstance(part, int) else vocabulary.encode(part))]
