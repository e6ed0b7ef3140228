"""From PTX text to the statements of one kernel."""

import re
from typing import NamedTuple

from .state import PtxError


class Statement(NamedTuple):
    guard: str | None  # a predicate, perhaps after `!`
    opcode: str
    operands: list[str]


class Kernel(NamedTuple):
    parameters: list[str]
    statements: list[Statement]
    labels: dict[str, int]
    symbols: dict[str, int]  # each variable's address in its own space
    local_bytes: int


def parse(ptx, entry):
    ptx = re.sub(r"//.*", "", ptx)
    if not (found := re.search(rf"\.entry {entry}\((.*?)\)[^{{]*\{{(.*)\}}", ptx, re.DOTALL)):
        raise PtxError(f"there is no kernel {entry}")
    symbols = dict.fromkeys(re.findall(r"\.extern \.shared .* (\w+)\[\]", ptx), 0)
    statements, labels, local_bytes = [], {}, 0
    for text in found[2].split(";"):
        # Braces round statements only scope names, which no nested block here reuses.
        while start := re.match(r"\s*(?:[{}]|([$\w]+):(?!:))", text):
            if start[1]:
                labels[start[1]] = len(statements)
            text = text[start.end() :]
        if local := re.fullmatch(r"\s*\.local \.align \d+ \.b8\s+(\w+)\[(\d+)\]", text):
            symbols[local[1]] = local_bytes
            local_bytes += -(-int(local[2]) // 16) * 16
        elif text.strip() and not re.match(r"\s*\.(reg|pragma)\b", text):
            guard, opcode, rest = re.fullmatch(r"\s*(?:@(\S+)\s+)?(\S+)(.*)", text, re.DOTALL).groups()
            statements.append(Statement(guard, opcode, re.findall(r"\{.*?\}|[^,]+", "".join(rest.split()))))
    return Kernel(
        re.findall(r"(\w+)(?:\[\d+\])?\s*(?:,|$)", found[1].strip()), statements, labels, symbols, local_bytes
    )
