"""Gathers the kernel's source and headers, from TensorRT-LLM's libraries or from a checkout."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ...base import installed
from ...base.releases import Change, Release
from .. import scan
from ..headers import NoHeaders, headers_in
from .result import NotChecked

EXTRA = "pip install '.[kernel-check]', in a checkout of trtllm-harmony-fix"
_IN_A_CHECKOUT = Path("cpp", "kernels", "xqa")
_CUDA_HEADERS = (
    "cuda_bf16.h*",
    "cuda_fp16.h*",
    "cuda_fp8.h*",
    "vector_types.h",
    "vector_functions.h",
    "device_types.h",
)


class KernelSource(NamedTuple):
    text: bytes
    headers: Mapping[str, bytes]
    may_split: bool = True  # whether its release may split a request's keys among several thread blocks


def from_libraries(libraries: Iterable[Path]) -> KernelSource:
    try:
        found = [(library, source.text) for library in libraries for source in scan.sources_in(library)]
        if not found:
            raise NotChecked("no library of TensorRT-LLM with the kernel's source was found")
        if len({text for _, text in found}) > 1:
            raise NotChecked("the libraries hold different versions of the kernel; name one with --library")
        library, text = found[0]
        return KernelSource(text, headers_in(library), _may_split(library.parent.parent))
    except (NoHeaders, OSError) as error:
        raise NotChecked(str(error)) from error


def from_checkout(checkout: Path) -> KernelSource:
    """Reads the source from a checkout. `checkout` is the top of TensorRT-LLM's repository, or the kernel's folder."""
    folder = checkout if (checkout / "mha.cu").exists() else checkout / _IN_A_CHECKOUT
    if not (folder / "mha.cu").exists():
        raise NotChecked(f"{checkout} is no checkout of TensorRT-LLM: it has no {_IN_A_CHECKOUT / 'mha.cu'}")
    package = folder.joinpath("..", "..", "..", "tensorrt_llm")
    try:
        return KernelSource((folder / "mha.cu").read_bytes(), headers_for(folder), _may_split(package))
    except OSError as error:
        raise NotChecked(str(error)) from error


def headers_for(folder: Path) -> dict[str, bytes]:
    """The kernel's own headers and the CUDA headers that TensorRT-LLM's build embeds with them, by file name."""
    try:
        from cuda.pathfinder import find_nvidia_header_directory
    except ImportError as error:
        raise NotChecked(f"it needs cuda-python ({error}). Run {EXTRA}") from error
    if not (include := find_nvidia_header_directory("cudart")):
        raise NotChecked(f"CUDA's headers were not found. Run {EXTRA}")
    cuda = [path for pattern in _CUDA_HEADERS for path in Path(include).glob(pattern)]
    return {path.name: path.read_bytes() for path in sorted([*folder.glob("*.h"), *folder.glob("*.cuh"), *cuda])}


def _may_split(package: Path) -> bool:
    """Whether this release may launch several thread blocks for one request.

    The launch is in compiled code, so only the version can tell. An unknown release is assumed to do so.
    """
    release = Release(installed.version_in(package))
    return not release.is_known or release.has(Change.SEVERAL_THREAD_BLOCKS)
