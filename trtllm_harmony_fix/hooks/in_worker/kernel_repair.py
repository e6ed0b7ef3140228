"""Hook `kernel-repair`: edits the kernel's source in memory, before NVRTC compiles it at warm-up."""

import ctypes
import re
from pathlib import Path

from ...kernel import memory, scan
from ...kernel.edits import CannotEdit, Change, changes_for
from ...trtllm.lookup import DoesNotFit
from ..patcher import Patcher

_LIBRARY = re.compile(r"tensorrt_llm.*\.so(\.\d+)*( \(deleted\))?$")
edited: set[str] = set()  # the names of the edits made in this process


def install(patcher: Patcher) -> None:
    try:
        copies, changes = _changes_needed()
        if not copies:
            raise CannotEdit("no library that this process has loaded holds the kernel's source")
        memory.overwrite([change for _, change in changes])
    except (CannotEdit, OSError) as error:
        raise DoesNotFit(str(error)) from error
    edited.update(name for name, _ in changes)

    def undo() -> None:
        memory.overwrite([Change(address, new, old) for _, (address, old, new) in changes])
        edited.difference_update(name for name, _ in changes)

    patcher.on_undo(undo)


def obstacle_here() -> str | None:
    """Why the kernel cannot be repaired in this process, or None. What stops the repair here stops it in a worker too.

    The test writes the same bytes back over this process's copy of the source, so it changes nothing.
    """
    try:
        memory.overwrite([change._replace(new=change.old) for _, change in _changes_needed()[1]])
    except Exception as error:  # whatever the error, the kernel stays as it was
        return str(error) or repr(error)
    return None


def _changes_needed() -> tuple[int, list[tuple[str, Change]]]:
    """How many copies of the source are mapped, and every change that they need."""
    copies, changes = 0, []
    for path in sorted({mapping.path for mapping in memory.mappings() if _LIBRARY.search(mapping.path)}):
        for offset, text in scan.sources_in(Path(path)):
            for address in memory.addresses_of(path, offset, len(text)):
                copies += 1
                needed = changes_for(ctypes.string_at(address, len(text)))
                changes += [(name, change._replace(offset=address + change.offset)) for name, change in needed.items()]
    return copies, changes
