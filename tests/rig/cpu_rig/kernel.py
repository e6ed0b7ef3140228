"""Gives a source tree what a build would: a library that holds the text of the attention kernel.

The library is that text alone, mapped as a loader maps read-only data, so no compiler is needed. It lies in a temporary
tree of links, and the source tree stays as it is.
"""

import atexit
import functools
import mmap
import os
import shutil
import sys
import tempfile
from pathlib import Path

LIBRARY = Path("libs", "libtensorrt_llm.so.0")
OF_THE_TREE = object()
_mapped: list[mmap.mmap] = []


def with_library(environment: dict, kernel: object) -> dict:
    """The variables that make TensorRT-LLM load with this kernel: a text, OF_THE_TREE, or None for no source."""
    variable = "TRTLLM_SRC" if environment.get("TRTLLM_SRC") else "PYTHONPATH"
    folders = environment.get(variable, "").split(os.pathsep)
    tree = next((folder for folder in folders if Path(folder, "tensorrt_llm").is_dir()), None)
    if kernel is None or tree is None or Path(tree, "tensorrt_llm", "libs").exists():
        return {}
    linked = _linked(Path(tree).absolute(), _source_in(Path(tree)) if kernel is OF_THE_TREE else kernel)
    return {variable: os.pathsep.join(str(linked) if folder == tree else folder for folder in folders)}


def load(package: Path) -> None:
    if (package / LIBRARY).exists():
        with (package / LIBRARY).open("rb") as file:
            _mapped.append(mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ))


def is_edited() -> bool:
    """Whether the text that would be compiled now differs from the file's."""
    return any(library.find(b"SPEC_DEC?srcOffset", 0) >= 0 for library in _mapped)


def _source_in(tree: Path) -> str:
    """A tree without one, such as the stand-in, gets flashinfer's copy."""
    own = tree / "cpp" / "kernels" / "xqa" / "mha.cu"
    return (own if own.exists() else Path(sys.prefix, "share", "xqa", "mha.cu")).read_text()


@functools.cache
def _linked(tree: Path, source: str) -> Path:
    linked = Path(tempfile.mkdtemp(prefix="trtllm-with-kernel-"))
    atexit.register(shutil.rmtree, linked)
    (library := linked / "tensorrt_llm" / LIBRARY).parent.mkdir(parents=True)
    library.write_bytes(b"\0%s\0" % source.encode())
    for path in (*tree.iterdir(), *(tree / "tensorrt_llm").iterdir()):
        if path != tree / "tensorrt_llm":
            (linked / path.relative_to(tree)).symlink_to(path)
    return linked
