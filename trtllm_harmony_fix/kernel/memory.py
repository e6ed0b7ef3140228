"""Overwrites bytes of a library as this process has it mapped. The mapping is private, so the file stays as it is."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .edits import CannotEdit, Change

_PROTECTION = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: str
    offset: int
    path: str


def mappings() -> list[Mapping]:
    found = []
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        addresses, permissions, offset, _, _, *path = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in addresses.split("-"))
        found.append(Mapping(start, end, permissions, int(offset, 16), "".join(path)))
    return found


def addresses_of(path: str, offset: int, length: int) -> list[int]:
    """Every place where these bytes of the file are mapped, whole and readable."""
    runs: list[Mapping] = []
    for mapping in mappings():
        if mapping.path == path and mapping.permissions.startswith("r"):
            last = runs[-1] if runs else None
            if last and last.end == mapping.start and mapping.offset - last.offset == mapping.start - last.start:
                runs[-1] = last._replace(end=mapping.end)
            else:
                runs.append(mapping)
    return [run.start + offset - run.offset for run in runs if 0 <= offset - run.offset <= run.end - run.start - length]


def overwrite(changes: Sequence[Change], page_size: int = mmap.PAGESIZE) -> None:
    """Makes all the changes or none. Here each change's `offset` is an address in memory."""
    for address, old, _ in changes:
        if ctypes.string_at(address, len(old)) != old:
            raise CannotEdit("the library in memory differs from its file")
    pages = {page for at, old, _ in changes for page in range(at - at % page_size, at + len(old), page_size)}
    with contextlib.ExitStack() as stack:
        for page in sorted(pages):
            stack.enter_context(_writable(page, page_size))
        for address, _, new in changes:
            ctypes.memmove(address, new, len(new))
        if any(ctypes.string_at(address, len(new)) != new for address, _, new in changes):
            for address, old, _ in changes:
                ctypes.memmove(address, old, len(old))
            raise CannotEdit("the edit did not read back")


@contextlib.contextmanager
def _writable(page: int, size: int) -> Iterator[None]:
    permissions = next(mapping.permissions for mapping in mappings() if mapping.start <= page < mapping.end)
    if not permissions.endswith("p"):
        raise CannotEdit("the library is mapped shared, so an edit would change its file")
    protection = sum(_PROTECTION.get(letter, 0) for letter in permissions)
    _protect(page, size, protection | mmap.PROT_WRITE)
    try:
        yield
    finally:
        _protect(page, size, protection)


def _protect(page: int, size: int, protection: int) -> None:
    if ctypes.CDLL(None, use_errno=True).mprotect(ctypes.c_void_p(page), ctypes.c_size_t(size), protection):
        raise CannotEdit(f"mprotect failed: {os.strerror(ctypes.get_errno())}")
