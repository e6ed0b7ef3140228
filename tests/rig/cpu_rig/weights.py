"""Reads a checkpoint's files as a real load does, so that they are in the page cache afterwards."""

import mmap
from pathlib import Path


def read(*folders) -> None:
    """The mappings outlive the call, in a cycle, until garbage is collected. So do a real load's tensors."""
    cycle = []
    cycle.append(cycle)
    for path in (path for folder in filter(None, folders) for path in Path(folder).glob("*.safetensors")):
        if path.stat().st_size:
            with path.open("rb") as file:
                cycle.append(mapped := mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ))
            mapped[:: mmap.PAGESIZE]
