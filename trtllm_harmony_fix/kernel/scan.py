"""Finds the text of `mha.cu` in a shared library on disk, in little memory."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..base.installed import package_folder
from . import elf

_SEARCH_STRING = b"ThrdRegRowMax"  # a type that several of XQA's files use
_ONLY_IN_MHA = (b"CTA_ROW_MAX_BACKWARD_METHOD", b"addAttentionSinks", b"idxHeadTokenInGrp")
_CHUNK = 4 << 20
_MAX_SOURCE = 1 << 20


class Source(NamedTuple):
    offset: int
    text: bytes


def installed_libraries() -> list[Path]:
    """TensorRT-LLM's shared libraries, found without importing it."""
    folder = package_folder()
    found = [*folder.glob("libs/*.so*"), *folder.glob("*.so")] if folder else []
    return sorted({path.resolve() for path in found if path.is_file()})


def sources_in(library: Path) -> tuple[Source, ...]:
    status = library.stat()
    return _sources_in(library, status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=64)
def _sources_in(library: Path, _size: int, _modified: int) -> tuple[Source, ...]:
    with library.open("rb") as file:
        return tuple(
            found for found in strings_with(file, _SEARCH_STRING) if any(w in found.text for w in _ONLY_IN_MHA)
        )


def strings_with(file: BinaryIO, needle: bytes) -> Iterator[Source]:
    """Each C string in the file that contains `needle`."""
    for position, end in _outside_device_code(file):
        while (offset := _find(file, needle, position, end)) is not None:
            yield (string := _c_string_at(file, offset, position))
            position = string.offset + len(string.text)


def _find(file: BinaryIO, needle: bytes, position: int, end: int) -> int | None:
    for start in range(position, end, _CHUNK):
        if (index := elf.read(file, start, _CHUNK + len(needle)).find(needle)) >= 0:
            return start + index if start + index < end else None
    return None


def _c_string_at(file: BinaryIO, offset: int, floor: int) -> Source:
    start = max(floor, offset - _MAX_SOURCE)
    before = elf.read(file, start, offset - start).rpartition(b"\0")[2]
    return Source(offset - len(before), before + elf.read(file, offset, _MAX_SOURCE).partition(b"\0")[0])


def _outside_device_code(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """The ranges of the file that lie outside its compiled GPU code, which is most of the file and holds no source."""
    position = 0
    for offset, size in sorted((s.offset, s.size) for s in elf.sections(file) if s.name == b".nv_fatbin"):
        yield position, offset
        position = max(position, offset + size)
    yield position, os.fstat(file.fileno()).st_size
