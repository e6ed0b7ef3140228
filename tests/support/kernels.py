"""Real shared libraries that embed XQA's source as TensorRT-LLM's does."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

from support import hosts

XQA = Path(sys.prefix, "share", "xqa")  # from the flashinfer-python 0.5.3 wheel: `sinks` defective, `window` absent
# That copy has no such statement, so the tests of `window` append the one that its hash stands for.
WINDOW_STATEMENT = "\ntok0SeqLen = cacheSeqLen - actualQSeqLen + 1 + idxHeadTokenInGrp;\n"


def mha():
    return (XQA / "mha.cu").read_text()


def fixed(source):
    return source.replace("[srcOffset] - globalRowMax", "[srcOffset % headGrpSize] - globalRowMax")


def with_another_hash(source):
    return source.replace("expf(attentionSinks[", "__expf(attentionSinks[")


def build_library(path, source):
    """It also holds XQA's other kernels, whose code resembles the defects."""
    texts = {"kernel_source": source, **{name: (XQA / f"{name}.cu").read_text() for name in ("mha_sm90", "mla_sm120")}}
    escaped = {name: "".join(f"\\{byte:03o}" for byte in text.encode()) for name, text in texts.items()}
    code = "".join(f'const char* {name}(void) {{ return "{text}"; }}\n' for name, text in escaped.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", path], input=code, text=True, check=True)
    return path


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
