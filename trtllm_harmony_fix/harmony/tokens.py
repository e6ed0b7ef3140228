"""Harmony's special token ids, and the bytes of the ordinary ones."""

from collections.abc import Callable
from typing import Any

BANG = 0  # "!", which is what argmax picks from NaN logits
FIRST_SPECIAL = 199998
END_OF_TEXT = 199999
RETURN = 200002
CONSTRAIN = 200003
CHANNEL = 200005
START = 200006
END = 200007
MESSAGE = 200008
CALL = 200012

STOP_TOKENS = frozenset({RETURN, CALL, END_OF_TEXT})
MARKERS = {
    FIRST_SPECIAL: "<|startoftext|>",
    END_OF_TEXT: "<|endoftext|>",
    RETURN: "<|return|>",
    CONSTRAIN: "<|constrain|>",
    CHANNEL: "<|channel|>",
    START: "<|start|>",
    END: "<|end|>",
    MESSAGE: "<|message|>",
    CALL: "<|call|>",
}


def is_ordinary(token: int) -> bool:
    return 0 <= token < FIRST_SPECIAL


class Vocabulary:
    """Looks up ordinary tokens, and remembers them. Share one between decoders."""

    def __init__(self, token_bytes: Callable[[int], bytes], encode: Callable[[str], list[int]]) -> None:
        self._token_bytes = token_bytes
        self.encode = encode  # to ordinary tokens only: a marker in the text stays text
        self.plain: dict[int, str] = {}  # tokens seen so far that are whole characters
        self._others: dict[int, bytes] = {}

    @classmethod
    def of(cls, encoding: Any) -> "Vocabulary":
        """Wrap an openai-harmony encoding."""
        return cls(
            lambda token: encoding.decode([token], errors="surrogateescape").encode(errors="surrogateescape"),
            lambda text: encoding.encode(text, disallowed_special=()),
        )

    def bytes_of(self, token: int) -> bytes:
        if (text := self.plain.get(token)) is not None:
            return text.encode()
        if (raw := self._others.get(token)) is None:
            raw = self._token_bytes(token)
            text = raw.decode(errors="ignore")
            if token != BANG and text.encode() == raw:  # runs of BANG must be counted, so it is never plain
                self.plain[token] = text
            else:
                self._others[token] = raw
        return raw

    def spell(self, token: int) -> str:
        """A token as people write it, for display."""
        if is_ordinary(token):
            return self.bytes_of(token).decode(errors="backslashreplace")
        return MARKERS.get(token, f"<|{token}|>")
