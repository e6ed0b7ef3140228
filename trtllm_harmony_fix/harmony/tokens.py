"""Harmony's special token ids, and the bytes of the ordinary ones."""

from collections.abc import Callable
from typing import Any

from .encoder import text_encoder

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
VOCABULARY_SIZE = 201088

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
    """Looks up ordinary tokens, and remembers them. Share one between parsers."""

    def __init__(self, token_bytes: Callable[[int], bytes], encode: Callable[[str], list[int]]) -> None:
        self._token_bytes = token_bytes
        self.encode = encode  # gives ordinary tokens only: a marker in the text stays text
        self.seen: dict[int, bytes] = {}  # the bytes of each token looked up; never BANG, whose runs must be counted
        self.plain: dict[int, str] = {}  # the text of the seen tokens that are whole characters
        self.blank: set[int] = set()  # the seen tokens that are white space

    @classmethod
    def of(cls, encoding: Any) -> "Vocabulary":
        """Wrap an openai-harmony encoding."""
        return cls(
            lambda token: encoding.decode([token], errors="surrogateescape").encode(errors="surrogateescape"),
            text_encoder(encoding),
        )

    def bytes_of(self, token: int) -> bytes:
        if token == BANG:
            return b"!"
        if (raw := self.seen.get(token)) is None:
            raw = self.seen[token] = self._token_bytes(token)
            if (text := raw.decode(errors="ignore")).encode() == raw:
                if text.isspace():
                    self.blank.add(token)
                self.plain[token] = text
        return raw

    def spell(self, token: int) -> str:
        """A token as people write it, for display."""
        if is_ordinary(token):
            return self.bytes_of(token).decode(errors="backslashreplace")
        return MARKERS.get(token, f"<|{token}|>")
