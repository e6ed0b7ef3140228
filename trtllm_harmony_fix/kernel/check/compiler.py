"""Compiles the kernel for gpt-oss with drafts, with the options of TensorRT-LLM's nvrtcWrapper.cpp."""

from collections.abc import Mapping
from typing import Any

from cuda.bindings import nvjitlink, nvrtc

from .cases import GROUP_SIZE, HEAD_SIZE, PAGE_SIZE
from .result import NotChecked

_MACROS = {
    "GENERATE_CUBIN": 1,
    "NDEBUG": 1,
    "SPEC_DEC": 1,
    "IS_SPEC_DEC_TREE": 0,
    "SLIDING_WINDOW": 1,
    "M_TILESIZE": 32,
    "INPUT_FP16": 0,
    "DTYPE": "__nv_bfloat16",
    "HEAD_ELEMS": HEAD_SIZE,
    "HEAD_GRP_SIZE": GROUP_SIZE,
    "TOKENS_PER_PAGE": PAGE_SIZE,
    "BEAM_WIDTH": 1,
    "USE_CUSTOM_BARRIER": 1,
    "LOW_PREC_OUTPUT": 0,
    "USE_INPUT_KV": 0,
    "ROPE_STYLE": 0,
    "SKIP_SOFTMAX_ATTN": 0,
    "__FORCE_INCLUDE_CUDA_FP16_HPP_FROM_FP16_H__": 1,
    "__FORCE_INCLUDE_CUDA_BF16_HPP_FROM_BF16_H__": 1,
}


def to_ptx(source: bytes, headers: Mapping[str, bytes], sm: int, *, fp8: bool) -> str:
    target = {90: "90a", 120: "89", 121: "89"}.get(sm, str(sm))
    macros = _MACROS | {"CACHE_ELEM_ENUM": 2 if fp8 else 0}
    options = ["-dw", "--use_fast_math", "-default-device", f"-arch=compute_{target}"]
    options += [f"-D{name}={value}" for name, value in macros.items()]
    names = [name.encode() for name in headers]
    program = _nvrtc("nvrtcCreateProgram", source, b"mha.cu", len(names), list(headers.values()), names)
    try:
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if failure:
            log = _text(program, "ProgramLog").strip().partition("\n")[0]
            raise NotChecked(f"the kernel does not compile for sm_{sm}: {log or failure.name}")
        return _text(program, "PTX")
    finally:
        _nvrtc("nvrtcDestroyProgram", program)


def to_cubin(ptx: str, sm: int) -> bytes:
    """Assembles the PTX with nvJitLink. The driver could do it, but refuses PTX from a toolkit newer than itself."""
    target = {90: "90a", 120: "120f", 121: "120f"}.get(sm, str(sm))
    try:
        linker = nvjitlink.create(1, [f"-arch=sm_{target}"])
        try:
            nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx.encode(), len(ptx.encode()), "mha.ptx")
            nvjitlink.complete(linker)
            cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
            nvjitlink.get_linked_cubin(linker, cubin)
            return bytes(cubin)
        finally:
            nvjitlink.destroy(linker)
    except (nvjitlink.nvJitLinkError, RuntimeError) as error:
        raise NotChecked(f"the kernel could not be assembled for sm_{sm}: {error}") from error


def _text(program: Any, kind: str) -> str:
    buffer = bytearray(_nvrtc(f"nvrtcGet{kind}Size", program))
    _nvrtc(f"nvrtcGet{kind}", program, buffer)
    return buffer.rstrip(b"\0").decode(errors="replace")


def _nvrtc(function: str, *arguments: Any) -> Any:
    try:
        failure, *values = getattr(nvrtc, function)(*arguments)
    except RuntimeError as error:
        raise NotChecked(f"NVRTC, CUDA's compiler, could not be loaded: {error}") from error
    if failure:
        raise NotChecked(f"{function} failed with {failure.name}")
    return values[0] if values else None
