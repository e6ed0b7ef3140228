"""Sound turns with some of their framing tokens dropped, doubled, replaced or added to."""

import json
import re
from typing import NamedTuple

from cpu_rig import model
from support.harmony import FINAL, NEXT, ROME, SAY, THINK, header, tool
from trtllm_harmony_fix.harmony.tokens import MARKERS

_PARTS = [(THINK, True), ("Need the weather.", False), (NEXT + header(), True), (ROME, False), ("<|call|>", True)]
_WORDS = ["!", " the", "\n", "{", '"', ".", " ", "json", "analysis", "final", "assistant", "user", " to", "é", "7"]


def framing_mutations(every=False):
    marked = [(token, is_framing) for text, is_framing in _PARTS for token in model.encode(text)]
    tokens = [token for token, _ in marked]
    others = [*MARKERS, 200013, *(model.encode(word)[0] for word in _WORDS)] if every else [0, 290, 200007, 200002]
    for index, (token, is_framing) in enumerate(marked):
        if is_framing:
            for replacement in ([], [token, token], *([other] for other in others if other != token)):
                yield [*tokens[:index], *replacement, *tokens[index + 1 :]]


class Meant(NamedTuple):
    parts: list  # framing and text, by turns
    script: dict  # what a healthy model then means to say


_OPTIONAL = {"type": "object", "properties": {"table": {"type": "string"}}}
SPOILT_TOOLS = [tool(), tool("drop_rows", _OPTIONAL), tool("drop", _OPTIONAL)]
_TABLE = '{"table":"tmp"}'
_DROPS = {"reasoning": "Mull it over.", "call": {"name": "drop_rows", "arguments": {"table": "tmp"}}}
_ANSWERS = {"reasoning": "Mull it over.", "answer": "It is sunny."}
_RECIPIENT_FIRST = " to=functions.drop_rows<|channel|>commentary <|constrain|>json<|message|>"
MEANT = [
    Meant([header("drop_rows"), _TABLE, "<|call|>"], _DROPS),
    Meant([THINK, "Mull it over.", NEXT + header("drop_rows"), _TABLE, "<|call|>"], _DROPS),
    Meant([THINK, "Mull it over.", NEXT + _RECIPIENT_FIRST, _TABLE, "<|call|>"], _DROPS),
    Meant([THINK, "Mull it over.", NEXT + SAY, "One moment.", NEXT + header("drop_rows"), _TABLE, "<|call|>"], _DROPS),
    Meant([THINK, "Mull it over.", NEXT + FINAL, "It is sunny.", "<|return|>"], _ANSWERS),
    Meant([FINAL, "It is sunny.", "<|return|>"], _ANSWERS),
]
_JUNK = ["!", " the", "\n", "{", "}", "{}", '"', ".", " ", "json", "analysis", "final", "ary", " to", "=", "é", "7"]
_WRONG_TOKENS = [*MARKERS, *MARKERS, 200013, *(model.encode(word)[0] for word in _JUNK)]
_HEADER_PART = re.compile(r"<\||functions|drop|_rows|comment|to=|table")


def spoil(meant, count, chance):
    """The turn's tokens, with `count` of those in its framing spoilt. The JSON's own are left alone."""
    tokens = [(token, index % 2 == 0) for index, text in enumerate(meant.parts) for token in model.encode(text)]
    places = chance.sample([index for index, (_, is_framing) in enumerate(tokens) if is_framing], count)
    spoilt = [token for token, _ in tokens]
    for index in sorted(places, reverse=True):
        right, wrong = spoilt[index], chance.choice(_WRONG_TOKENS)
        spoilt[index : index + 1] = chance.choice([[], [wrong], [wrong, right]])
    return spoilt


def what_is_wrong(tokens, meant, calls, content):
    """None if no call is invented, and no header is shown. `calls` has names and parsed arguments."""
    written = model.ENCODING.decode(tokens)
    for name, arguments in calls:
        # Some spoilt turns are sound ones that say something else, and nothing can tell.
        is_empty_on_purpose = re.search(r"<\|message\|>\s*(\{\}\s*<|<\|call)|\{\}[\s}]*<\|(call|return|end)", written)
        is_written = arguments == json.loads(_TABLE) or (arguments == {} and is_empty_on_purpose)
        is_named = name == meant.script.get("call", {}).get("name") or re.search(rf"{name}(?!_rows)", written)
        if not (is_written and is_named) or len(calls) > 1:
            return f"invented {calls}"
    # Text within a body is never a header, a framing token in mid-answer is a quotation, and a wrong `final` opens one.
    if written.count("final") > "".join(meant.parts).count("final"):
        return None
    shown = re.split(r"sunny|moment|over", content)[0]
    if re.search(r"moment\.<\|end", written):
        shown = content.partition("sunny")[0]
    return f"showed {content!r}" if _HEADER_PART.search(shown) else None
