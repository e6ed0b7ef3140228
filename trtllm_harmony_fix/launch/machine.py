"""The versions and hardware that a report describes."""

import importlib.metadata
import platform
from typing import Any

import psutil

from .. import __version__
from ..base import installed
from ..kernel.gpu import first_gpu

_PACKAGES = ("tensorrt-llm", "torch", "transformers", "openai-harmony", "xgrammar", "fastapi", "openai", "mpi4py")


def machine_facts() -> dict[str, Any]:
    versions = {"trtllm-harmony-fix": __version__, "python": platform.python_version()}
    versions |= {name: version for name in _PACKAGES if (version := _version(name))}
    gpu, memory = first_gpu(), psutil.virtual_memory()
    return {
        "versions": versions | {"tensorrt-llm": installed.version() or versions.get("tensorrt-llm")},
        "platform": platform.platform(),
        "gpu": gpu and gpu._asdict(),
        "memory_bytes": {"MemTotal": memory.total, "MemAvailable": memory.available, "MemFree": memory.free},
    }


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
