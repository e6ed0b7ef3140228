"""Says how much of a long call's arguments may go to the client, and whether a resume could go on from there."""

import re
from collections.abc import Sequence

from . import json_text
from .json_prefix import JsonPrefix

TRAIL = 32  # tokens; JSON usually breaks a few tokens after the wrong one
_NEXT_MEMBER = r'\s*,\s*""\s*:'  # in a skeleton


class ArgumentStream:
    """What it gives out trails the model, and never includes the closing brace."""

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
        """`pieces` is the text, token by token. False, with nothing changed, if it breaks the JSON."""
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
        """A bracket too many or too few shows only where its array or object ends, which may be far from it.

        `breaking_text` is empty if the message ended too early.
        """
        json = self._json
        culprit = next((character for character in breaking_text if not json.extend(character)), "")
        if not json.is_open:  # more members follow the end of the whole; a comma alone is more likely prose
            return culprit == "," and breaking_text != ","
        if not legacy and self._may_have_sent_wrong_opening(culprit, breaking_text):
            return True
        closed = None if json.is_in_string else json.just_closed
        if not (closed and closed.start < self._sent_length <= closed.end):
            return False
        if not culprit:  # the last brace is missing, unless a member's own brace is
            return closed.is_object and self._has_sent(_NEXT_MEMBER, closed.start)
        return culprit in ("]", "}", ":") or (culprit == "{" and closed.is_object)

    def may_have_sent_extra_brace(self) -> bool:
        """A brace that closes an inner object too early shows only as one too many at the very end."""
        return self._has_sent(rf"\}}(?:{_NEXT_MEMBER}|\s*,?\s*$)", 0)

    def _may_have_sent_wrong_opening(self, culprit: str, breaking_text: str) -> bool:
        """A member's value has a `[` before it and no `]` after it, or the reverse."""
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
