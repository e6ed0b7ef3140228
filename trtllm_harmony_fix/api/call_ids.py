"""The ids that calls are given, and how to know one again after a client has rewritten it.

An id is a prefix and a *code* of 24 random letters and digits. That passes the known limits unchanged: 40 characters,
of letters, digits, `_` and `-`. Clients that do rewrite ids strip the `_`, add to either end, or cut the end off.
"""

import base64
import collections
import os
import re

CODE_LENGTH = 24
SHORTEST_CODE = 4  # what is left of a code when a client cuts the id to nine characters
_POSSIBLE_CODE = re.compile(rf"(?:^|call|toolu|[^A-Za-z0-9])(?=([A-Za-z0-9]{{{SHORTEST_CODE},{CODE_LENGTH}}}))")
_LONGEST_SEARCHED = 100


class CallIds:
    """Makes the ids for the tool calls of one reply, and remembers their codes."""

    def __init__(self, prefix: str = "call_") -> None:
        self._prefix = prefix
        self.codes: collections.defaultdict[int, list[str]] = collections.defaultdict(list)  # by choice

    def new(self, choice: int = 0) -> str:
        code = base64.b64encode(os.urandom(CODE_LENGTH * 3 // 4), altchars=b"Aa").decode()
        self.codes[choice].append(code)
        return self._prefix + code


def possible_codes(call_id: str) -> list[str]:
    """The parts of a client's id that could be a code, or the start of one."""
    return _POSSIBLE_CODE.findall(call_id[:_LONGEST_SEARCHED])
