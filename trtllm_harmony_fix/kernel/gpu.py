"""Which GPU this machine has."""

import shutil
import subprocess
import sys
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    sm: int  # compute capability: 121 on a DGX Spark
    driver: str | None = None


def has_another_kernel(sm: int) -> bool:
    """Whether a GPU of this compute capability verifies drafts with a kernel other than XQA."""
    return sm >= 100 and sm not in (120, 121)


def first_gpu() -> Gpu | None:
    """The first GPU, or None if neither torch nor nvidia-smi finds one. torch is asked only if it is already loaded."""
    if torch := sys.modules.get("torch"):
        try:
            properties = torch.cuda.get_device_properties(0)
            return Gpu(properties.name, 10 * properties.major + properties.minor)
        except (AssertionError, RuntimeError):  # torch was built without CUDA, or sees no device
            pass
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        first_line = subprocess.run(query, capture_output=True, text=True, timeout=2).stdout.partition("\n")[0]
        name, capability, driver = (field.strip() for field in first_line.rsplit(",", 2))
        return Gpu(name, int(capability.replace(".", "")), driver)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None
