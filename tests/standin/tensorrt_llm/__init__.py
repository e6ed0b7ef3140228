"""A small stand-in for TensorRT-LLM, written from its public names and its known faults. CI serves through it.

STANDIN_ERA picks the shape: A (to 1.3.0rc3), B (rc12, rc13), C (late 1.3.0rc), or D (serve/api).
"""

import ctypes
import os
from pathlib import Path

from cpu_rig import kernel

ERA = os.environ.get("STANDIN_ERA", "B")
IS_LATE = ERA in ("C", "D")
LIBRARIES = [ctypes.CDLL(path) for path in Path(__file__).parent.glob("libs/*.so")]
kernel.load(Path(__file__).parent)
__version__ = {"A": "1.3.0rc3", "B": "1.3.0rc13", "C": "1.3.0rc29", "D": "1.4.0rc4"}[ERA]
