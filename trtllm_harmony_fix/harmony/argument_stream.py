"""Decides how much of a long call's arguments may be streamed, and whether a resume could continue from there."""

import re
from collections.abc import Sequence

from . import json_text
from .json_prefix import JsonPrefix

TRAIL = 32  # tokens held back, because JSON usually breaks a few tokens after the wrong one
_NEXT_MEMBER = r'\s*,\s*""\s*:'  # a comma and the next key, in JSON whose strings json_text.skeleton has emptied


class ArgumentStream:
    """The arguments of one streamed call. The text sent stays `trail` tokens behind, and omits the closing brace."""

    def __init__(self, trail: int, sent: str = "") -> None:
        self._trail = trail
        self._json = JsonPrefix()
        self._json.extend(sent)
        self._sent_earlier, self._sent_length = sent, len(sent)
        self._pieces: list[str] = []  # one for each token that ends a character
        self.sent_tokens = 0

    @property
    def is_open(self) -> bool:
        return self._json.is_open

    @property
    def is_in_string(self) -> bool:
        return self._json.is_in_string

    @property
    def sent(self) -> str:
        return self._sent_earlier + "".join(self._pieces[: self.sent_tokens])

    def add(self, text: str, pieces: Sequence[str]) -> bool:
        """Add text, which `pieces` gives token by token. Returns False, and changes nothing, if it breaks the JSON."""
        if not self._json.extend(text):
            return False
        self._pieces += pieces
        return True

    def release(self) -> str:
        pieces, start, json = self._pieces, self.sent_tokens, self._json
        end = len(pieces) - self._trail
        room = (json.sure_length if self._trail or not json.is_open else json.length) - self._sent_length
        if end <= start or len(pieces[start]) > room:
            return ""
        text = "".join(pieces[start:end])
        while len(text) > room:
            end -= 1
            text = text[: -len(pieces[end])]
        self.sent_tokens = end
        self._sent_length += len(text)
        return text

    def may_have_sent_the_damage(self, breaking_text: str, *, legacy: bool = False) -> bool:
        """Whether the mistake that broke the JSON may lie in the part that the client already has.

        An extra or missing bracket shows only where its array or object ends, which may be much later. `breaking_text`
        is the text that broke the JSON, and is empty if the message ended too early.
        """
        json = self._json
        culprit = next((character for character in breaking_text if not json.extend(character)), "")
        if not json.is_open:  # the object closed too early if more members follow; a lone comma is more likely prose
            return culprit == "," and breaking_text != ","
        if not legacy and self._may_have_sent_wrong_opening(culprit, breaking_text):
            return True
        closed = None if json.is_in_string else json.just_closed
        if not (closed and closed.start < self._sent_length <= closed.end):
            return False
        if not culprit:  # a brace is missing: the last one, or an inner object's that was due in the sent part
            return closed.is_object and self._has_sent(_NEXT_MEMBER, closed.start)
        return culprit in ("]", "}", ":") or (culprit == "{" and closed.is_object)

    def may_have_sent_extra_brace(self) -> bool:
        """Whether the client may already have a brace that closed an inner object too early.

        Such a brace shows only at the very end, as one brace too many.
        """
        return self._has_sent(rf"\}}(?:{_NEXT_MEMBER}|\s*,?\s*$)", 0)

    def _may_have_sent_wrong_opening(self, culprit: str, breaking_text: str) -> bool:
        """Whether the client already has the start of a value with a `[` but no `]`, or a `]` but no `[`."""
        bracket, value = self._json.open_array, self._json.last_value_start
        text = self._sent_earlier + "".join(self._pieces) + breaking_text
        if bracket is None:
            if culprit != "]" or value is None or value >= self._sent_length:
                return False
            # If the string holds the `[`, the fault is a quotation mark that was not escaped, as in row["x"].
            return text.count("]", value) > text.count("[", value)
        after_item = json_text.skeleton(json_text.after_first_value(text[bracket + 1 :]))
        return bracket < self._sent_length and bool(re.match(rf"\s*\}}|{_NEXT_MEMBER}", after_item))

    def _has_sent(self, pattern: str, start: int) -> bool:
        return bool(re.search(pattern, json_text.skeleton(self.sent[start:])))
