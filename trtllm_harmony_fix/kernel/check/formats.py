"""The two number formats that the kernel reads and NumPy lacks. Each is held as its bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def to_bf16(values: Array) -> Array:
    """The values as the bits of bf16, rounded towards zero."""
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def from_bf16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_fp8(values: Array) -> Array:
    """The values as the bits of fp8 (E4M3), rounded towards zero."""
    magnitudes = np.searchsorted(from_fp8(np.arange(127)), np.abs(values), side="right") - 1
    return np.asarray(magnitudes + 128 * (values < 0), np.uint8)


def from_fp8(bits: Array) -> Array:
    exponent, fraction = (bits >> 3 & 15).astype(np.int32), (bits & 7) / 8
    magnitude = np.where(exponent == 0, fraction / 64, np.ldexp(1 + fraction, exponent - 7))
    return np.where(bits & 127 == 127, np.nan, np.where(bits & 128, -magnitude, magnitude)).astype(np.float32)
