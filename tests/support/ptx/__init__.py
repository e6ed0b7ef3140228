"""Runs a PTX kernel on the CPU, a warp at a time. It knows only the instructions that XQA's mha.cu compiles to.

Warps take turns and asynchronous copies finish at once, so it shows no race and no timing. Approximate and
flush-to-zero instructions are computed in full precision.
"""

from .device import Interpreter
from .state import PtxError

__all__ = ["Interpreter", "PtxError"]
