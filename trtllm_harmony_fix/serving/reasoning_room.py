"""Decides how much of a loop's remembered reasoning is left out, when the context cannot hold it all.

Leaving any out makes the engine read the prompt again from there, so the old reasoning goes all together, and seldom.
The decision is replayed for every earlier step of the loop. That way the next request leaves out the same reasoning,
and the server needs no record of the conversation.
"""

import itertools
from collections.abc import Sequence

_NEWEST = 4  # this many of the newest calls keep their reasoning while it fits
_SHARE_FOR_THE_REPLY = 16  # older reasoning gives way in the last sixteenth of the context
_SHORT_REPLY = 1024  # tokens


def calls_to_strip(sizes: Sequence[int], lengths: Sequence[int], longest: int) -> int:
    """How many of the earliest calls lose their reasoning.

    `sizes[i]` is the tokens of call i's reasoning. `lengths[i]` is those of the prompt after that call, with none lost.
    """
    before, stripped = [0, *itertools.accumulate(sizes)], 0
    ample = longest // _SHARE_FOR_THE_REPLY
    for calls, length in enumerate(lengths, 1):
        free_with_all, first_new = longest - length, max(calls - _NEWEST, 0)
        usual_size = (before[calls] - before[first_new]) // (calls - first_new)
        for_next_step = max(min(_SHORT_REPLY, ample), usual_size * 3 // 2)
        # While the next step fits, reading the prompt again is worth its time only if that doubles the reply's room.
        older = before[first_new] - before[stripped]
        if free_with_all + before[stripped] < max(for_next_step, min(ample, older)):
            stripped = max(stripped, first_new)
        while stripped < calls and free_with_all + before[stripped] < for_next_step:
            stripped += 1
    return stripped
