"""Filters that an answer passes through on its way to the client."""

from collections.abc import Sequence

from ..harmony import json_text
from ..harmony.prompt import JsonFormat

_SPACE = " \t\r\n"
_OPENINGS = {
    "object": "{",
    "array": "[",
    "string": '"',
    "number": "-0123456789",
    "integer": "-0123456789",
    "boolean": "tf",
    "null": "n",
}


class StopStrings:
    """Ends the answer at the first stop string, holding back any text that could be the start of one."""

    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self._stops, self._include = stops, include
        self._last_bytes = {stop.encode(errors="replace")[-1] for stop in stops}
        self._held = ""

    def may_end_in(self, raw: bytes) -> bool:
        return not self._last_bytes.isdisjoint(raw)

    def filter(self, text: str) -> tuple[str, str | None]:
        """What may be sent, and the stop string if one was reached."""
        text, self._held = self._held + text, ""
        if found := [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start, matched = min(found)
            return text[: end if self._include else start], matched
        safe = min(self._possible_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    @staticmethod
    def _possible_start(text: str, stop: str) -> int:
        start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        return len(text) if start < 0 else start


class JsonGate:
    """Lets an answer through only once it has begun as the JSON that was asked for."""

    def __init__(self, answer_format: JsonFormat, prefill: str) -> None:
        self.is_junk = False
        self.has_sent = bool(prefill)
        self._pieces = [prefill]
        self._head = ""  # its first two characters that are not space
        declared = answer_format.schema.get("type")
        types = [declared] if isinstance(declared, str) else declared if isinstance(declared, list) else _OPENINGS
        self._openings = "".join(_OPENINGS.get(str(name), "") for name in types)

    @property
    def is_undecided(self) -> bool:
        return len(self._head) < 2 and not self.has_sent

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def is_json(self) -> bool:
        return not self.is_junk and json_text.is_json(self.text)

    def filter(self, text: str, *, may_open: bool) -> str:
        self._pieces.append(text)
        if self.has_sent:
            return text
        if len(self._head) < 2:
            self._head = (self._head + "".join(c for c in text if c not in _SPACE))[:2]
            self.is_junk = bool(self._head) and not self._begins_well()
        # A bare number or word cannot be told from prose until it ends.
        is_certain = len(self._head) == 2 and self._head[0] in '{["' and not self.is_junk
        return self.flush() if is_certain and may_open else ""

    def flush(self) -> str:
        if self.has_sent:
            return ""
        self.has_sent = True
        return self.text

    def _begins_well(self) -> bool:
        first, second = self._head[0], self._head[1:]
        allowed = {"{": '"}', "[": "]" + "".join(_OPENINGS.values())}.get(first)
        return first in self._openings and (allowed is None or second in allowed)
