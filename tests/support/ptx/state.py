"""Memory and registers."""

from dataclasses import dataclass, field

import numpy as np

LANES = np.arange(32)
SHARED_WINDOW = 1 << 44  # where shared memory lies among generic addresses
_UNSET = np.zeros(32, np.uint32)
_GAP = 256


class PtxError(Exception):
    pass


class Memory:
    """Every access is checked for alignment, and against the allocations. Fresh bytes read as NaN."""

    def __init__(self, name, base=0):
        self.name, self.base = name, base
        self.bytes, self._allocated = np.empty(0, np.uint8), np.empty(0, bool)

    def allocate(self, size):
        address, padded = self.base + len(self.bytes), size + _GAP + -size % _GAP
        self.bytes = np.concatenate([self.bytes, np.full(padded, 0xFF, np.uint8)])
        self._allocated = np.concatenate([self._allocated, np.arange(padded) < size])
        return address

    def place(self, data):
        start = (address := self.allocate(len(data))) - self.base
        self.bytes[start : start + len(data)] = np.frombuffer(data, np.uint8)
        return address

    def read(self, addresses, size):
        return self.bytes[self._indices(addresses, size)]

    def write(self, addresses, rows):
        self.bytes[self._indices(addresses, rows.shape[1])] = rows

    def _indices(self, addresses, size):
        starts = addresses - self.base
        indices = starts[:, None] + np.arange(size)
        if len(starts) and (starts.min() < 0 or starts.max() + size > len(self.bytes)):
            raise PtxError(f"an access is outside {self.name} memory")
        if not self._allocated[indices].all():
            raise PtxError(f"an access is outside {self.name} memory's allocations")
        if (starts % size).any():
            raise PtxError(f"an access to {self.name} memory is misaligned")
        return indices


@dataclass
class Mbarrier:
    expected: int
    arrived: int = 0
    phase: int = 0


@dataclass
class Block:
    memories: dict[str, Memory]
    mbarriers: dict[int, Mbarrier] = field(default_factory=dict)
    arrivals: int = 0  # at any barrier: while it grows, the block is not stuck


class Warp:
    def __init__(self, block, registers, local_bytes):
        self.block, self.registers, self.local_bytes = block, registers, local_bytes
        self.memories = block.memories | {"local": Memory("local")}
        self.memories["local"].allocate(32 * local_bytes)
        self.active = None  # a mask of lanes, or None for all

    @property
    def lanes(self):
        return LANES if self.active is None else LANES[self.active]

    def get(self, name, dtype):
        return as_type(self.registers.get(name, _UNSET), dtype)

    def set(self, name, value):
        if self.active is not None:
            old = self.registers.get(name, _UNSET)
            widest = old.dtype if old.itemsize > value.itemsize and value.dtype != bool else value.dtype
            value = np.where(self.active, as_type(value, widest), as_type(old, widest))
        self.registers[name] = value


def as_type(value, dtype):
    """The same bits, cut or extended."""
    if value.dtype == dtype:
        return value
    if value.itemsize == dtype.itemsize:
        return value.view(dtype)
    bits = value.view(f"u{value.itemsize}") if value.dtype.kind == "f" else value
    return bits.astype(f"u{dtype.itemsize}").view(dtype)
