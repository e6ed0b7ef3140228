"""Every way to drop, double or replace one framing token of a sound call."""

from cpu_rig import model
from support.harmony import NEXT, ROME, THINK, header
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
