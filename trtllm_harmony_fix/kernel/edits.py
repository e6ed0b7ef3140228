"""The edits in `patches/`: how each finds its place in the source, judges it, and rewrites it at the same length."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..base.files import data_folder

DEFECTIVE, UNKNOWN, FIXED, ABSENT = WORST_FIRST = ("defective", "unknown", "fixed", "absent")
_COMMENT = re.compile(rb"//[^\n]*|/\*.*?\*/", re.DOTALL)


class CannotEdit(Exception):
    pass


class Change(NamedTuple):
    offset: int
    old: bytes
    new: bytes


def minified(code: bytes) -> bytes:
    """The code with only the spaces that separate words, so that layout does not matter."""
    return re.sub(rb"(?<!\w) | (?!\w)", b"", b" ".join(code.split()))


@dataclass(frozen=True)
class Edit:
    name: str
    effect: str  # what the defect does, worded to follow "The kernel"
    why: str
    link: str
    removal: str
    anchor: str  # a regular expression for where the function or statement begins
    ends_with: str
    fixed_if: str  # `fixed_if` and `defective_if` are regular expressions for the minified code at the anchor
    defective_if: str
    absent_if: str  # a regular expression that matches the whole minified source if it lacks the feature
    sha256: str  # `sha256` and `writes` apply to the minified text at the anchor, comments included
    writes: dict[str, str]

    def state(self, source: bytes) -> str:
        """The state of this edit's defect in the source.

        Every state but UNKNOWN needs a pattern to match. A missing anchor alone does not show that the defect is
        absent.
        """
        source = _COMMENT.sub(b" ", source)
        if not (places := self._places(source)):
            return ABSENT if re.search(self.absent_if.encode(), minified(source)) else UNKNOWN
        code = minified(b"\n".join(text for _, text in places))
        if re.search(self.fixed_if.encode(), code):
            return FIXED
        return DEFECTIVE if re.search(self.defective_if.encode(), code) else UNKNOWN

    def change(self, source: bytes) -> Change:
        if len(places := self._places(source)) != 1:
            raise CannotEdit(f"the anchor of the edit `{self.name}` matches {len(places)} times")
        offset, old = places[0]
        new = minified(old)
        if hashlib.sha256(new).hexdigest() != self.sha256:
            raise CannotEdit(f"the code that the edit `{self.name}` rewrites has another hash")
        for before, after in self.writes.items():
            new = new.replace(before.encode(), after.encode())
        # The newlines are put back, so that later lines keep their numbers.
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
    """One change for each defect in this source, by the edit's name. Raises CannotEdit if any cannot be made."""
    states = {edit.name: edit.state(source) for edit in load_edits()}
    changes = {edit.name: edit.change(source) for edit in load_edits() if states[edit.name] == DEFECTIVE}
    unknown = [name for name, state in states.items() if state == UNKNOWN]
    # Upstream fixed both defects together, so a source with one is likely to have the other.
    if changes and unknown:
        raise CannotEdit(f"the code that the edit `{unknown[0]}` is for was not recognised")
    return changes


def changed(source: bytes, changes: Iterable[Change]) -> bytes:
    for offset, old, new in changes:
        source = source[:offset] + new + source[offset + len(old) :]
    return source
