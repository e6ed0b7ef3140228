"""Real shared libraries that embed XQA's source as TensorRT-LLM's does."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import hosts

XQA = Path(sys.prefix, "share", "xqa")  # from the flashinfer-python 0.5.3 wheel: `sinks` defective, `window` absent
# That copy has no such statement, so tests append it. Those marked `on_upstream_source` meet it in its place.
WINDOW_STATEMENT = "\ntok0SeqLen = cacheSeqLen - actualQSeqLen + 1 + idxHeadTokenInGrp;\n"
UPSTREAM_XQA = Path(os.environ.get("TRTLLM_SRC", ""), "cpp", "kernels", "xqa")
on_upstream_source = pytest.mark.skipif(
    not (UPSTREAM_XQA / "mha.cu").exists(), reason="needs TRTLLM_SRC, with cpp/kernels/xqa"
)


def upstream_mha():
    return (UPSTREAM_XQA / "mha.cu").read_text()


def mha():
    return (XQA / "mha.cu").read_text()


def fixed(source):
    return half_fixed(source).replace("srcOffset < headGrpSize", "srcOffset < warpTile.y")


def half_fixed(source):
    """The right sink, which still only the first token's rows get."""
    return source.replace("[srcOffset] - globalRowMax", "[srcOffset % headGrpSize] - globalRowMax")


def with_another_hash(source):
    return source.replace("expf(attentionSinks[", "__expf(attentionSinks[")


def build_library(path, source, headers=None, options=()):
    """It also holds XQA's other kernels, whose code resembles the defects."""
    texts = {"kernel_source": source, **{name: (XQA / f"{name}.cu").read_text() for name in ("mha_sm90", "mla_sm120")}}
    code = "".join(
        f"const char* {name}(void) {{ return {_literal(text.encode())}; }}\n" for name, text in texts.items()
    )
    if headers:
        for name, entries in {"contents": headers.values(), "names": map(str.encode, headers)}.items():
            code += f"const char* const {name}[] = {{{', '.join(map(_literal, entries))}}};\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["gcc", *options, "-shared", "-fPIC", "-x", "c", "-", "-o", path], input=code, text=True, check=True)
    return path


def _literal(text):
    return '"' + "".join(f"\\{byte:03o}" for byte in text) + '"'


def without_launcher(source):
    """flashinfer adds host code at the end, which NVRTC cannot compile."""
    return source[: source.index(b"static uint32_t configureKernel()")] + b"#endif\n"


def source_in_memory(library):
    function = ctypes.CDLL(library).kernel_source
    function.restype = ctypes.c_char_p
    return function()


def host_with_kernel(folder, source, capability="12.1", **more):
    """The environment of a stand-in TensorRT-LLM that has this kernel, on a machine that reports this GPU."""
    shutil.copytree(hosts.TESTS / "standin" / "tensorrt_llm", folder / "tensorrt_llm")
    build_library(folder / "tensorrt_llm" / "libs" / "libtensorrt_llm.so", source)
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho 'NVIDIA GB10, {capability}, 580.95'\n")
    (folder / "nvidia-smi").chmod(0o755)
    return {
        "PYTHONPATH": f"{folder}:{hosts.TESTS / 'rig'}",
        "PATH": f"{folder}:{os.environ['PATH']}",
        "STANDIN_RESULTS": str(folder),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        **more,
    }
