"""Reads the headers that TensorRT-LLM hands to NVRTC with the kernel, from its library on disk.

They are C strings, listed by two arrays of pointers in the same order: one of names, one of contents. Symbols may be
stripped, so each array is found by one entry that we can recognise. A pointer's value is in its relocation.
"""

import re
import struct
from pathlib import Path
from typing import BinaryIO

from . import elf, scan

_KNOWN_NAME = b"mha_stdheaders.cuh"
_ONLY_IN_ITS_CONTENT = re.compile(rb"namespace mha\b.*\bclass numeric_limits\b", re.DOTALL)
_FILE_NAME = re.compile(rb"\w+\.(h|hpp|cuh)")
_RELATIVE = (8, 1027)  # R_X86_64_RELATIVE and R_AARCH64_RELATIVE
_READ_ONLY_DATA = (b".rodata", b".lrodata")  # upstream's x86-64 build puts strings over 64 KiB in .lrodata
_POINTER = 8
_MAX_HEADER = 4 << 20


class NoHeaders(Exception):
    pass


def headers_in(library: Path) -> dict[str, bytes]:
    with library.open("rb") as file:
        strings = _string_pointers(file)

        def text(pointer: int, limit: int) -> bytes:
            return elf.read(file, strings[pointer], limit).partition(b"\0")[0] if pointer in strings else b""

        def the_pointer_to(offsets: set[int]) -> int:
            if len(pointers := [pointer for pointer, offset in strings.items() if offset in offsets]) != 1:
                raise NoHeaders(f"the table of the kernel's headers was not found in {library}")
            return pointers[0]

        named = scan.strings_with(file, _KNOWN_NAME + b"\0")
        name = the_pointer_to({offset + len(found) - len(_KNOWN_NAME) for offset, found in named})
        held = scan.strings_with(file, b"namespace mha")
        distance = the_pointer_to({offset for offset, found in held if _ONLY_IN_ITS_CONTENT.search(found)}) - name
        while _FILE_NAME.fullmatch(text(name - _POINTER, 256)):
            name -= _POINTER
        headers = {}
        while _FILE_NAME.fullmatch(file_name := text(name, 256)):
            if name + distance not in strings:
                raise NoHeaders(f"the text of the kernel's header {file_name.decode()} was not found in {library}")
            headers[file_name.decode()] = text(name + distance, _MAX_HEADER)
            name += _POINTER
    return headers


def _string_pointers(file: BinaryIO) -> dict[int, int]:
    """For the address of each pointer into the read-only data, the offset in the file that it points to."""
    sections = {section.name: section for section in elf.sections(file)}
    if not (table := sections.get(b".rela.dyn")):
        return {}
    read_only = [sections[name] for name in _READ_ONLY_DATA if name in sections]
    relocations = struct.iter_unpack("<QQQ", elf.read(file, table.offset, table.size - table.size % 24))
    return {
        pointer: target - data.address + data.offset
        for pointer, kind, target in relocations
        for data in read_only
        if kind in _RELATIVE and 0 <= target - data.address < data.size
    }
