"""Checks the kernel of an installed TensorRT-LLM on this machine's GPU."""

from collections.abc import Iterable
from pathlib import Path

from .. import scan
from ..gpu import has_another_kernel
from ..headers import NoHeaders, headers_in
from .result import KernelComparison, NotChecked


def check_libraries(libraries: Iterable[Path]) -> KernelComparison:
    """Raises NotChecked if it cannot."""
    try:
        library, source = _the_source(libraries)
        headers = headers_in(library)
    except (NoHeaders, OSError) as error:
        raise NotChecked(str(error)) from error
    try:
        from .driver import first_device
        from .run import check
    except ImportError as error:
        raise NotChecked(f"it needs NumPy and cuda-python, which NVIDIA's container has ({error})") from error
    with first_device() as device:
        if has_another_kernel(device.sm):
            raise NotChecked(f"{device.name} (sm_{device.sm}) verifies drafts with another kernel")
        return check(device, source, headers)


def _the_source(libraries: Iterable[Path]) -> tuple[Path, bytes]:
    found = [(library, source.text) for library in libraries for source in scan.sources_in(library)]
    if not found:
        raise NotChecked("no library of TensorRT-LLM with the kernel's source was found")
    if len({text for _, text in found}) > 1:
        raise NotChecked("the libraries hold different versions of the kernel; name one with --library")
    return found[0]
