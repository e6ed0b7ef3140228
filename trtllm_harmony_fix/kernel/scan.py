"""Finds the text of `mha.cu` in a shared library on disk, in little memory."""

import functools
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..base.installed import package_folder

_LANDMARK = b"ThrdRegRowMax"  # a type that several of XQA's files use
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
def _sources_in(library: Path, size: int, _modified: int) -> tuple[Source, ...]:
    sources = []
    with library.open("rb") as file:
        for position, end in _outside_device_code(file, size):
            while (landmark := _next_landmark(file, position, end)) is not None:
                string = _c_string_at(file, landmark, position)
                if any(word in string.text for word in _ONLY_IN_MHA):
                    sources.append(string)
                position = string.offset + len(string.text)
    return tuple(sources)


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    return os.pread(file.fileno(), size, offset)


def _next_landmark(file: BinaryIO, position: int, end: int) -> int | None:
    for start in range(position, end, _CHUNK):
        if (index := _read(file, start, _CHUNK + len(_LANDMARK)).find(_LANDMARK)) >= 0:
            return start + index if start + index < end else None
    return None


def _c_string_at(file: BinaryIO, offset: int, floor: int) -> Source:
    start = max(floor, offset - _MAX_SOURCE)
    before = _read(file, start, offset - start).rpartition(b"\0")[2]
    return Source(offset - len(before), before + _read(file, offset, _MAX_SOURCE).partition(b"\0")[0])


def _outside_device_code(file: BinaryIO, size: int) -> Iterator[tuple[int, int]]:
    """Compiled GPU code is most of the file, and holds no source."""
    position = 0
    for offset, length in sorted(_sections_named(file, size, b".nv_fatbin")):
        yield position, min(offset, size)
        position = max(position, offset + length)
    yield position, size


def _sections_named(file: BinaryIO, size: int, wanted: bytes) -> list[tuple[int, int]]:
    """Each one's offset and length, in a 64-bit little-endian ELF file. Any other file has none, and is read whole."""
    header = _read(file, 0, 64)
    if len(header) < 64 or not header.startswith(b"\x7fELF\x02\x01"):
        return []
    table, entry_size, count, names_index = struct.unpack_from("<Q10xHHH", header, 40)
    if entry_size != 64 or names_index >= count or table + 64 * count > size:
        return []
    sections = list(struct.iter_unpack("<I20xQQ24x", _read(file, table, 64 * count)))
    names = _read(file, min(sections[names_index][1], size), min(sections[names_index][2], _MAX_SOURCE))
    return [(offset, length) for name, offset, length in sections if names.startswith(wanted + b"\0", name)]
