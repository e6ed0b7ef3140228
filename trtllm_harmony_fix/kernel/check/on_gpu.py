"""Checks a kernel on this machine's GPU."""

from typing import Any

from .. import scan
from ..gpu import has_another_kernel
from .result import KernelComparison, NotChecked
from .sources import EXTRA, KernelSource, from_libraries


def check_on_gpu(source: KernelSource) -> KernelComparison:
    """Runs the stock and the edited kernel on the first GPU. Raises NotChecked if the check cannot run here."""
    try:
        from .driver import first_device
        from .run import cases_for, check
    except ImportError as error:
        raise NotChecked(f"it needs NumPy and cuda-python ({error}). Run {EXTRA}") from error
    with first_device() as device:
        if has_another_kernel(device.sm):
            raise NotChecked(f"{device.name} (sm_{device.sm}) verifies drafts with another kernel")
        return check(device, source.text, source.headers, cases_for(source))


def installed_kernel_check() -> dict[str, Any]:
    """What `kernel-check --json` prints."""
    try:
        return check_on_gpu(from_libraries(scan.installed_libraries())).to_json()
    except NotChecked as reason:
        return reason.to_json()
