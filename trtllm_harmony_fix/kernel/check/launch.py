"""Calls the kernel as TensorRT-LLM's decoderXQAImplJIT.cpp does when it verifies drafts."""

import math
import re
import struct
from typing import NamedTuple, Protocol

import numpy as np

from .cases import FP8_SCALE, GROUP_SIZE, WINDOW, AttentionCase, AttentionInputs
from .formats import Array, from_bf16
from .result import NotChecked

ENTRY = "kernel_mha"
_BLOCK = (128, 1, 2)
_NO_WINDOW = 131072  # a layer with full attention is given the longest sequence as its window
_SCRATCH_PER_BLOCK = 16 << 10  # a block's row maxima, sums and outputs take under 5 KiB
_BF16_NAN = 0x7FC0
_PARAMETERS = {  # the kernel's parameters in order, each with its `struct` format
    "qSeqLen": "I",
    "nbKHeads": "I",
    "headGrpSize": "I",
    "qCuSeqLens": "Q",
    "slidingWinSize": "I",
    "qScale": "f",
    "output": "Q",
    "q": "Q",
    "mask": "Q",
    "attentionSinks": "Q",
    "cacheList": "QQQI4x",
    "batchSize": "I",
    "kvCacheScale": "Q",
    "semaphores": "Q",
    "scratch": "Q",
}


class KernelLaunch(NamedTuple):
    entry: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    arguments: list[bytes]


class Device(Protocol):
    name: str
    sm: int

    def upload(self, data: bytes) -> int:
        """Copies the data to new memory on the device, and returns its address."""

    def run(self, ptx: str, launch: KernelLaunch) -> None: ...

    def download(self, address: int, size: int) -> bytes: ...

    def free_all(self) -> None: ...


def require_known_signature(source: bytes, ptx: str) -> None:
    """Raises NotChecked unless the kernel takes the parameters in `_PARAMETERS`.

    The source gives their names and order. The PTX gives their sizes, which depend on macros.
    """
    declared = re.search(rf"\bvoid\s+{ENTRY}\s*\((.*?)\)\s*\{{", source.decode(errors="replace"), re.DOTALL)
    words = iter(re.findall(r"\w+", re.sub(r"//.*", "", declared[1])) if declared else ())
    compiled = re.search(rf"\.entry {ENTRY}\((.*?)\)", ptx, re.DOTALL)
    types = re.findall(r"\.[bufs](\d+) [^,\[]*(?:\[(\d+)\])?", compiled[1]) if compiled else []
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in types]
    known_sizes = [struct.calcsize(f"<{layout}") for layout in _PARAMETERS.values()]
    if sizes != known_sizes or not all(name in words for name in _PARAMETERS):
        raise NotChecked(f"this release's {ENTRY} takes other parameters than those of 1.3.0rc3, which the check knows")


def attention_on(device: Device, ptx: str, case: AttentionCase, inputs: AttentionInputs) -> Array:
    def upload(array: Array) -> int:
        return device.upload(array.tobytes())

    requests = len(case.contexts)
    # For up to 16 tokens, upstream launches a block for every 16 rows, although a block handles 32. The spare blocks
    # must write nothing.
    row_blocks = -(-case.tokens * GROUP_SIZE // (16 if case.tokens <= 16 else 32))
    grid = (case.blocks, case.kv_heads * row_blocks, requests)
    output = upload(np.full_like(inputs.queries, _BF16_NAN))  # NaN reveals a row that is never written
    lengths = np.array(case.contexts, np.uint32) + np.uint32(case.tokens)
    values: dict[str, tuple[float, ...]] = {
        "qSeqLen": (case.tokens,),
        "nbKHeads": (case.kv_heads,),
        "headGrpSize": (GROUP_SIZE,),
        "qCuSeqLens": (upload(np.arange(requests + 1, dtype=np.uint32) * np.uint32(case.tokens)),),
        "slidingWinSize": (WINDOW if case.window else _NO_WINDOW,),
        "qScale": (1.0,),
        "output": (output,),
        "q": (upload(inputs.queries),),
        "mask": (upload(np.array([(2 << token) - 1 for token in range(case.tokens)] * requests, np.uint32)),),
        "attentionSinks": (upload(inputs.sinks) if case.sinks else 0,),
        "cacheList": (upload(inputs.pool), upload(inputs.pages), upload(lengths), inputs.pages.shape[-1]),
        "batchSize": (requests,),
        "kvCacheScale": (upload(np.array([FP8_SCALE], np.float32)) if case.fp8 else 0,),
        # The blocks that split a request's keys merge their results through `semaphores` and `scratch`.
        "semaphores": (upload(np.zeros(grid[1:], np.uint32)),),
        "scratch": (upload(np.full(math.prod(grid) * _SCRATCH_PER_BLOCK // 2, _BF16_NAN, np.uint16)),),
    }
    arguments = [struct.pack(f"<{layout}", *values[name]) for name, layout in _PARAMETERS.items()]
    device.run(ptx, KernelLaunch(ENTRY, grid, _BLOCK, _shared_bytes(ptx), arguments))
    bits = np.frombuffer(device.download(output, inputs.queries.nbytes), np.uint16)
    device.free_all()
    return from_bf16(bits).reshape(inputs.queries.shape)


def _shared_bytes(ptx: str) -> int:
    if not (size := re.search(r"\bsmemSize = (\d+);", ptx)):
        raise NotChecked("this release's kernel does not state its shared memory as smemSize")
    return int(size[1])
