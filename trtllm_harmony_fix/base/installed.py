"""Finds the installed TensorRT-LLM without importing it, which takes many seconds and fails with no GPU driver."""

import importlib.machinery
import re
import sys
from pathlib import Path


def package_folder() -> Path | None:
    spec = importlib.machinery.PathFinder.find_spec("tensorrt_llm")
    return Path(spec.origin).parent if spec and spec.origin else None


def version() -> str | None:
    return getattr(sys.modules.get("tensorrt_llm"), "__version__", None) or version_in(package_folder())


def version_in(package: Path | None) -> str | None:
    if not (package and (file := package / "version.py").is_file()):
        return None
    found = re.search(r"""__version__ = ["'](.+?)["']""", file.read_text(errors="replace"))
    return found[1] if found else None
