"""The edits in `patches/`: how each finds its place in the source, judges it, and rewrites it at the same length."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..base.data import data_folder

DEFECTIVE, UNKNOWN, FIXED, ABSENT = WORST_FIRST = ("defective", "unknown", "fixed", "absent")
_COMMENT = re.compile(rb"//[^\n]*|/\*.*?\*/", re.DOTALL)


class CannotEdit(Exception):
    pass


class Change(NamedTuple):
    offset: int
    old: bytes
    new: bytes


def squeezed(code: bytes) -> bytes:
    """The code with only the spaces that separate words, so that layout does not matter."""
    return re.sub(rb"(?<!\w) | (?!\w)", b"", b" ".join(code.split()))


@dataclass(frozen=True)
class Edit:
    name: str
    why: str
    link: str
    removal: str
    anchor: str  # a regular expression for where the function or statement begins
    ends_with: str
    fixed_if: str  # this and the fields below apply to its squeezed text
    defective_if: str
    sha256: str
    writes: dict[str, str]

    def state(self, source: bytes) -> str:
        if not (places := self._places(source)):
            return ABSENT
        code = squeezed(_COMMENT.sub(b" ", b"\n".join(text for _, text in places))).decode(errors="replace")
        return FIXED if self.fixed_if in code else DEFECTIVE if self.defective_if in code else UNKNOWN

    def change(self, source: bytes) -> Change:
        if len(places := self._places(source)) != 1:
            raise CannotEdit(f"the anchor of the edit `{self.name}` matches {len(places)} times")
        offset, old = places[0]
        new = squeezed(old)
        if hashlib.sha256(new).hexdigest() != self.sha256:
            raise CannotEdit(f"the code that the edit `{self.name}` rewrites has another hash")
        for before, after in self.writes.items():
            new = new.replace(before.encode(), after.encode())
        # The line numbers of what follows stay as they are.
        new = new.removesuffix(end := self.ends_with.strip().encode()) + b"\n" * old.count(b"\n") + end
        if len(new) > len(old):
            raise CannotEdit(f"the edit `{self.name}` does not fit at the same length")
        return Change(offset, old, new.ljust(len(old)))

    def _places(self, source: bytes) -> list[tuple[int, bytes]]:
        ending, places = self.ends_with.encode(), []
        for anchor in re.finditer(self.anchor.encode(), source):
            end = source.find(ending, anchor.start())
            places.append((anchor.start(), source[anchor.start() : end + len(ending) if end >= 0 else None]))
        return places


@functools.cache
def load_edits() -> tuple[Edit, ...]:
    return tuple(Edit(**json.loads(path.read_bytes())) for path in sorted(data_folder("patches").glob("*.json")))


def changes_for(source: bytes) -> dict[str, Change]:
    """One change for each defect in this source, or CannotEdit."""
    return {edit.name: edit.change(source) for edit in load_edits() if edit.state(source) == DEFECTIVE}


def changed(source: bytes, changes: Iterable[Change]) -> bytes:
    for offset, old, new in changes:
        source = source[:offset] + new + source[offset + len(old) :]
    return source
