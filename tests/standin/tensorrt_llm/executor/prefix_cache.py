"""Block reuse, exact to the token, as TensorRT-LLM's partial reuse is."""

import array
import bisect
import collections


class PrefixCache:
    def __init__(self, sequences: int = 128):
        self._held = collections.deque(maxlen=sequences)

    def add(self, owner, tokens: array.array) -> None:
        self._held.append((owner, tokens.tobytes()))

    def reusable(self, owner, prompt: array.array) -> int:
        """The last token of a prompt is always computed."""
        wanted = memoryview(prompt)[:-1]
        return max((_shared_length(held, wanted) for key, held in self._held if key == owner), default=0)


def _shared_length(held: bytes, wanted: memoryview) -> int:
    return bisect.bisect(range(len(wanted)), False, key=lambda last: not held.startswith(wanted[: last + 1]))
