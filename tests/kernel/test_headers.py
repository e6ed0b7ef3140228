import platform
import subprocess
import sys

import pytest

from support import kernels, nvrtc
from support.needs import needs
from trtllm_harmony_fix.kernel import elf, scan
from trtllm_harmony_fix.kernel.check.sources import headers_for
from trtllm_harmony_fix.kernel.headers import NoHeaders, headers_in

pytestmark = needs(programs=["gcc"])
needs_cuda_headers = needs(modules=["cuda"])


@needs_cuda_headers
@pytest.mark.parametrize("options", [["-O0"], ["-O3", "-s"], ["-O2", "-Wl,-O2", "-Wl,-z,noseparate-code"]])
def test_each_header_is_read_under_its_name(tmp_path, options):
    headers = headers_for(kernels.XQA)
    assert {"mma.cuh", "gmma.cuh"} < set(headers)  # a linker may store one name as the end of the other
    assert headers_in(kernels.build_library(tmp_path / "lib.so", "", headers, options)) == headers


@needs_cuda_headers
@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has the medium code model")
def test_long_headers_are_read_from_the_large_data_section(tmp_path):
    headers = headers_for(kernels.XQA)
    library = kernels.build_library(tmp_path / "lib.so", "", headers, ["-O2", "-mcmodel=medium"])
    with library.open("rb") as file:
        assert any(section.name == b".lrodata" and section.size > 1 << 16 for section in elf.sections(file))
    assert headers_in(library) == headers


@pytest.mark.parametrize("content", [b"", b"\x7fELF\x02\x01" + b"\xff" * 200, b"mha_stdheaders.cuh\0namespace mha"])
def test_a_file_that_is_no_library_has_none(tmp_path, content):
    (tmp_path / "lib.so").write_bytes(content)
    with pytest.raises(NoHeaders, match=r"lib\.so"):
        headers_in(tmp_path / "lib.so")


@pytest.mark.slow
@kernels.on_upstream_source
@needs(programs=["g++"], paths=[nvrtc.CUDA / "include" / "cuda_bf16.h"])
def test_what_upstreams_own_generator_embeds_is_read_back(tmp_path):
    generate = [sys.executable, "gen_cpp_header.py", "-o", tmp_path / "sources.h", "--cuda_root", nvrtc.CUDA]
    subprocess.run(generate, cwd=kernels.UPSTREAM_XQA, check=True)
    (tmp_path / "tensorrt_llm" / "common").mkdir(parents=True)
    (tmp_path / "tensorrt_llm" / "common" / "config.h").touch()
    code = """
        #define TRTLLM_NAMESPACE_BEGIN
        #define TRTLLM_NAMESPACE_END
        #include <vector>
        #include "sources.h"
        std::vector<char const*> everything() {
            std::vector<char const*> all{kernels::mha_cu_content, kernels::mha_sm90_cu_content};
            for (auto text : kernels::xqa_headers_content) all.push_back(text);
            for (auto text : kernels::xqa_headers_name) all.push_back(text);
            return all;
        }"""
    model = ["-mcmodel=medium"] if platform.machine() == "x86_64" else []  # as upstream builds
    build = ["g++", *model, "-std=c++17", "-O3", "-s", "-shared", "-fPIC", "-I.", "-x", "c++", "-", "-o", "lib.so"]
    subprocess.run(build, input=code, text=True, cwd=tmp_path, check=True)
    found = headers_in(tmp_path / "lib.so")
    assert found.items() <= headers_for(kernels.UPSTREAM_XQA).items()
    assert {"cuda_hint.cuh", "defines.h", "cuda_bf16.hpp", "device_types.h"} < set(found)
    assert [source.text.decode() for source in scan.sources_in(tmp_path / "lib.so")] == [kernels.upstream_mha()]
