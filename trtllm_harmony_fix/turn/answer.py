"""Applies a request's stop strings and JSON format to the answer, on its way to the client."""

from collections.abc import Sequence
from typing import NamedTuple

from ..harmony import json_text
from ..harmony.prompt import JsonFormat
from ..harmony.tokens import Vocabulary
from .options import TurnOptions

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


class AnswerSoFar(NamedTuple):
    sent_json: str = ""  # the text already sent; kept only for a JSON answer, which is checked whole at its end
    held: str = ""


class AnswerFilter:
    """Ends the answer at the first stop string, and holds it until it has begun as the JSON that was asked for."""

    def __init__(self, options: TurnOptions, start: AnswerSoFar) -> None:
        self.is_needed = bool(options.stop or options.answer_format)
        self.stop_string: str | None = None
        self.is_junk = False
        self._options = options
        self._last_bytes = {stop.encode(errors="replace")[-1] for stop in options.stop}
        self._possible_stop = ""  # the end of the text, held back because it may begin a stop string
        self._json = [start.sent_json]
        self._has_sent_json = bool(start.sent_json)
        self._head = ""  # the first two characters that are not space
        self.filter(start.held, is_live=False)

    def so_far(self) -> AnswerSoFar:
        if self._has_sent_json:
            return AnswerSoFar("".join(self._json), self._possible_stop)
        return AnswerSoFar("", "".join(self._json) + self._possible_stop)

    def as_json(self) -> str | None:
        text = "".join(self._json)
        return text if not self.is_junk and json_text.is_json(text) else None

    def may_end_in(self, tokens: Sequence[int], vocabulary: Vocabulary) -> bool:
        if self._options.answer_format and len(self._head) < 2 and not self._has_sent_json:
            return True
        seen = vocabulary.seen
        return bool(self._last_bytes) and not self._last_bytes.isdisjoint(b"".join([seen.get(t, b"") for t in tokens]))

    def filter(self, text: str, *, is_live: bool) -> str:
        """Take more of the answer, and return the text that may be sent now.

        A JSON answer starts to be sent only if `is_live`. Otherwise it is held, so that it can be checked whole.
        """
        if self._options.stop:
            text = self._before_stop(self._possible_stop + text)
        return self._if_json(text, is_live=is_live)

    def release(self) -> str:
        """At the end of a message, release the text that was held in case it began a stop string."""
        text, self._possible_stop = self._possible_stop, ""
        return self._if_json(text, is_live=False)

    def _before_stop(self, text: str) -> str:
        stops = self._options.stop
        if found := [(start + len(stop), start, stop) for stop in stops if (start := text.find(stop)) >= 0]:
            end, start, self.stop_string = min(found)
            self._possible_stop = ""
            return text[: end if self._options.include_stop else start]
        safe = min(_possible_start(text, stop) for stop in stops)
        self._possible_stop = text[safe:]
        return text[:safe]

    def _if_json(self, text: str, *, is_live: bool) -> str:
        if not (wanted := self._options.answer_format):
            return text
        self._json.append(text)
        if self._has_sent_json:
            return text
        if len(self._head) < 2:
            self._head = (self._head + "".join(c for c in text if c not in _SPACE))[:2]
            self.is_junk = bool(self._head) and not _begins_well(self._head, wanted)
        # A bare number or word cannot be told from prose until it ends.
        self._has_sent_json = is_live and len(self._head) == 2 and self._head[0] in '{["' and not self.is_junk
        return "".join(self._json) if self._has_sent_json else ""


def _possible_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start


def _begins_well(head: str, wanted: JsonFormat) -> bool:
    declared = wanted.schema.get("type")
    types = [declared] if isinstance(declared, str) else declared if isinstance(declared, list) else _OPENINGS
    openings = "".join(_OPENINGS.get(str(name), "") for name in types)
    may_follow = {"{": '"}', "[": "]" + "".join(_OPENINGS.values())}.get(head[0])
    return head[0] in openings and (may_follow is None or head[1:] in may_follow)
