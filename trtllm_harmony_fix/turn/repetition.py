"""Sees when reasoning has begun to repeat itself exactly."""

CHECK_EVERY = 64  # tokens; fixed positions make the verdict the same for any batching
MIN_CHARACTERS = 1500
MIN_REPEATS = 4
MAX_PERIOD = 4000
_PROBE = 200


class RepetitionWatch:
    def __init__(self) -> None:
        self.pieces: list[str] = []

    def repeated_characters(self) -> int:
        """How much of the text's end only repeats what came before it; 0 unless that is a loop."""
        tail = "".join(self.pieces)[-MAX_PERIOD * (MIN_REPEATS + 1) :]
        self.pieces[:] = [tail]
        if len(tail) < MIN_CHARACTERS:
            return 0
        earlier = tail.rfind(tail[-_PROBE:], max(0, len(tail) - _PROBE - MAX_PERIOD), len(tail) - 1)
        period = len(tail) - _PROBE - earlier
        span = max(MIN_CHARACTERS, period * MIN_REPEATS)
        if earlier < 0 or span > len(tail) or tail[-span:-period] != tail[period - span :]:
            return 0
        while span < len(tail) and tail[-span - 1] == tail[period - span - 1]:
            span += 1
        return span - period
