"""Compiles XQA with the real NVRTC, with the settings that TensorRT-LLM uses for gpt-oss."""

import ctypes
import sysconfig
from pathlib import Path

CUDA = Path(sysconfig.get_path("purelib"), "nvidia", "cu13")
MACROS = {
    "GENERATE_CUBIN": 1,
    "NDEBUG": 1,
    "INPUT_FP16": 0,
    "DTYPE": "__nv_bfloat16",
    "HEAD_ELEMS": 64,
    "HEAD_GRP_SIZE": 8,
    "BEAM_WIDTH": 1,
    "CACHE_ELEM_ENUM": 0,
    "TOKENS_PER_PAGE": 32,
    "USE_CUSTOM_BARRIER": 1,
    "SLIDING_WINDOW": 1,
    "IS_SPEC_DEC_TREE": 0,
    "LOW_PREC_OUTPUT": 0,
}


def compile_kernel(source: bytes, headers: Path, *, multi_token: bool, arch="sm_121a") -> bytes:
    ctypes.CDLL(next(CUDA.glob("lib/libnvrtc-builtins.so.*")))
    nvrtc, program = ctypes.CDLL(next(CUDA.glob("lib/libnvrtc.so.*"))), ctypes.c_void_p()
    macros = MACROS | {"SPEC_DEC": int(multi_token), "M_TILESIZE": 32 if multi_token else 8}
    options = ["-dw", "--use_fast_math", "-default-device", f"-arch={arch}", f"-I{headers}", f"-I{CUDA / 'include'}"]
    options = [option.encode() for option in (*options, *(f"-D{name}={value}" for name, value in macros.items()))]

    def output(kind):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    stubs = (ctypes.c_char_p * 1)(b""), (ctypes.c_char_p * 1)(b"cassert")  # NVRTC has assert built in
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, None, 1, *stubs) == 0
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    assert not failed, output("ProgramLog").decode()[:3000]
    return output("PTX" if arch.startswith("compute") else "CUBIN")
