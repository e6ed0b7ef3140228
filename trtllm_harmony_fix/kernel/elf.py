"""The little that we read of a 64-bit little-endian ELF file."""

import os
import struct
from typing import BinaryIO, NamedTuple

_MAX_NAMES = 1 << 20


class Section(NamedTuple):
    name: bytes
    address: int
    offset: int
    size: int


def read(file: BinaryIO, offset: int, size: int) -> bytes:
    return os.pread(file.fileno(), size, offset)


def sections(file: BinaryIO) -> list[Section]:
    """The sections that lie within the file's bounds. Empty if the file is not a 64-bit little-endian ELF file."""
    header, size = read(file, 0, 64), os.fstat(file.fileno()).st_size
    if len(header) < 64 or not header.startswith(b"\x7fELF\x02\x01"):
        return []
    table, entry_size, count, names_index = struct.unpack_from("<Q10xHHH", header, 40)
    if entry_size != 64 or names_index >= count or table + 64 * count > size:
        return []
    entries = list(struct.iter_unpack("<I12xQQQ24x", read(file, table, 64 * count)))
    names = read(file, min(entries[names_index][2], size), min(entries[names_index][3], _MAX_NAMES))
    found = (Section(names[name : names.find(b"\0", name)], *place) for name, *place in entries)
    return [section for section in found if section.offset + section.size <= size]
