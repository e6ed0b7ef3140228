"""Joins the bytes of tokens into whole characters."""

import codecs
import re

_UNDECODABLE = re.compile("[\udc80-\udcff]")


class CharacterJoiner:
    def __init__(self) -> None:
        self._pending = b""

    @property
    def is_mid_character(self) -> bool:
        return bool(self._pending)

    def join(self, raw: bytes, *, last: bool = False) -> tuple[str, bool]:
        """Return the characters now complete, and whether any had to be replaced with U+FFFD."""
        raw = self._pending + raw
        text, used = codecs.utf_8_decode(raw, "surrogateescape", last)
        self._pending = raw[used:]
        text, replaced = _UNDECODABLE.subn("\ufffd", text)
        return text, bool(replaced)
