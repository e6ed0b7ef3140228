"""`trtllm-harmony kernel-check`, from a real library through the real compiler and bindings to a mock driver."""

import json
import subprocess
import sys

import pytest

pytest.importorskip("cuda.bindings", reason="needs cuda-bindings; see scripts/test --all")

from support import kernels
from support.commands import harmony
from support.mock_driver import Library, MockDriver
from support.needs import needs
from trtllm_harmony_fix.kernel import scan
from trtllm_harmony_fix.kernel.check import compiler, driver
from trtllm_harmony_fix.kernel.check.cases import CASES, SPLIT_CASES
from trtllm_harmony_fix.kernel.check.run import cases_for
from trtllm_harmony_fix.kernel.check.sources import from_checkout, headers_for

pytestmark = needs(programs=["gcc"])
HEADERS = {"mha_stdheaders.cuh": b"namespace mha { template <class T> class numeric_limits; }"}
# It has the real kernel's signature, and the words by which its source is found. It computes no attention.
WRONG_KERNEL = """
// ThrdRegRowMax CTA_ROW_MAX_BACKWARD_METHOD
#include "mha_stdheaders.cuh"
struct Cache { void* pool; int* pages; unsigned* lengths; unsigned capacity; };
extern "C" { __device__ unsigned smemSize = 80000; }
extern "C" __global__ void kernel_mha(unsigned qSeqLen, unsigned nbKHeads, unsigned headGrpSize, unsigned* qCuSeqLens,
    unsigned slidingWinSize, float qScale, unsigned* output, unsigned* q, unsigned* mask, float* attentionSinks,
    Cache cacheList, unsigned batchSize, float* kvCacheScale, unsigned* semaphores, void* scratch)
{
    if (blockIdx.y == 0 && threadIdx.x < 32)
        for (unsigned i = threadIdx.x; i < batchSize * qSeqLen * nbKHeads * headGrpSize * 32; i += 32) output[i] = 0;
}
"""


@pytest.fixture(scope="session")
def libcuda(tmp_path_factory):
    return Library(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def gpu(libcuda, monkeypatch):
    mock = libcuda.driver = MockDriver()

    def to_cubin(ptx, sm):
        mock.ptx_of[cubin := compiler.to_cubin(ptx, sm)] = ptx
        return cubin

    monkeypatch.setattr(driver, "to_cubin", to_cubin)
    yield mock
    assert (mock.references, mock.crashes) == (0, [])


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(*sources, headers=HEADERS):
        libraries = [kernels.build_library(tmp_path / f"{i}.so", text, headers) for i, text in enumerate(sources)]
        monkeypatch.setattr(scan, "installed_libraries", lambda: libraries)

    return install


def assert_not_checked(reason):
    result = harmony("kernel-check", "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["checked"], found["stock"], found["edited"]) == (2, False, None, None)
    assert reason in found["reason"]


@pytest.mark.slow
def test_a_wrong_kernel_fails_and_the_report_says_so(gpu, install):
    install(WRONG_KERNEL)
    result = harmony("kernel-check")
    assert result.exit_code == 1 and "On Mock GB10, the stock kernel is wrong, and cannot be repaired" in result.stdout
    assert not gpu.allocations
    found = json.loads(harmony("report", "--json", "some/model").stdout)["kernel_check"]
    assert (found["checked"], found["edits"], list(found["stock"]["cases"])) == (
        True,
        [],
        list(map(str, CASES + SPLIT_CASES)),
    )
    assert (found["edited"]["agrees"], found["edited"]["max_error"]) == (False, 1)


def checkout(folder, source, version):
    (xqa := folder / "cpp" / "kernels" / "xqa").mkdir(parents=True)
    for name, text in {"mha.cu": source.encode(), **HEADERS}.items():
        (xqa / name).write_bytes(text)
    if version:
        (folder / "tensorrt_llm").mkdir()
        (folder / "tensorrt_llm" / "version.py").write_text(f'__version__ = "{version}"')
    return folder


@pytest.mark.parametrize(
    ("version", "splits"),
    [("1.2.1", False), ("1.3.0rc13", False), ("1.3.0rc20", True), ("1.3.0", True), ("1.4.0rc1", True), (None, True)],
)
def test_a_checkout_is_run_on_several_blocks_unless_its_release_never_is(tmp_path, version, splits):
    folder = checkout(tmp_path, WRONG_KERNEL, version)
    assert from_checkout(folder) == from_checkout(folder / "cpp" / "kernels" / "xqa")
    assert (SPLIT_CASES[0] in cases_for(from_checkout(folder))) == splits


def test_a_checkout_needs_nothing_installed(gpu, install, tmp_path):
    install()
    result = harmony("kernel-check", "--source", checkout(tmp_path / "tree", WRONG_KERNEL, "1.3.0rc13"))
    assert result.exit_code == 1 and "Not checked: several thread blocks" in result.stdout
    result = harmony("kernel-check", "--source", tmp_path)
    assert result.exit_code == 2 and "it has no cpp/kernels/xqa/mha.cu" in result.stdout


def test_output_that_is_never_written_does_not_agree(gpu, install):
    install(WRONG_KERNEL.replace("blockIdx.y == 0", "false"))
    result = harmony("kernel-check", "--json")
    found = json.loads(result.stdout, parse_constant=pytest.fail)["edited"]
    assert (result.exit_code, found["agrees"], found["max_error"]) == (1, False, None)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("void* scratch", "void* scratch, int more", "other parameters"),
        ("unsigned* q, unsigned* mask", "unsigned* mask, unsigned* q", "other parameters"),
        ("unsigned capacity;", "void* values; unsigned capacity;", "other parameters"),
        ("smemSize", "sharedSize", "smemSize"),
        ("output[i] = 0", "missing[i] = 0", 'identifier "missing" is undefined'),
        ("output[i] = 0", "output[i + (1 << 20)] = 0", "cuCtxSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("80000", "200000", "cuFuncSetAttribute failed with CUDA_ERROR_INVALID_VALUE"),
    ],
)
def test_a_kernel_that_cannot_be_run_is_not_checked(gpu, install, old, new, reason):
    install(WRONG_KERNEL.replace(old, new))
    assert_not_checked(reason)


@pytest.mark.slow
def test_another_projects_copy_of_the_kernel_is_not_checked(gpu, install):
    source = kernels.without_launcher(kernels.mha().encode()).decode()
    headers = {name: text.replace(b"#include <cassert>", b"") for name, text in headers_for(kernels.XQA).items()}
    install(source, headers=headers)
    assert_not_checked("other parameters")


@pytest.mark.parametrize(
    ("function", "error", "reason"),
    [
        ("cuInit", "NO_DEVICE", "no GPU can be used here (cuInit failed with CUDA_ERROR_NO_DEVICE)"),
        ("cuDevicePrimaryCtxRetain", "OUT_OF_MEMORY", "OUT_OF_MEMORY"),
        ("cuMemAlloc", "OUT_OF_MEMORY", "cuMemAlloc failed"),
        ("cuModuleLoadData", "NO_BINARY_FOR_GPU", "NO_BINARY_FOR_GPU"),
        ("cuMemcpyDtoH", "UNKNOWN", "cuMemcpyDtoH failed"),
    ],
)
def test_a_failure_of_the_driver_is_not_checked(gpu, install, function, error, reason):
    install(WRONG_KERNEL)
    gpu.failures[function] = error
    assert_not_checked(reason)


def test_a_gpu_that_never_runs_this_kernel_is_not_checked(gpu, install):
    install(WRONG_KERNEL)
    gpu.sm = 100
    assert_not_checked("(sm_100) verifies drafts with another kernel")


def test_without_one_source_and_its_headers_nothing_is_checked(gpu, install):
    install()
    assert_not_checked("no library")
    assert json.loads(harmony("report", "--json", "some/model").stdout)["kernel_check"]["checked"] is False
    install(WRONG_KERNEL, headers=None)
    assert_not_checked("headers was not found")
    install(WRONG_KERNEL, WRONG_KERNEL + "// another")
    assert_not_checked("--library")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("sys.modules['numpy'] = None", "it needs NumPy and cuda-python"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "no GPU can be used here"),
    ],
)
def test_a_machine_that_lacks_something_is_told_what(tmp_path, setup, reason):
    library = kernels.build_library(tmp_path / "lib.so", WRONG_KERNEL, HEADERS)
    code = f"import os, sys; {setup}; from trtllm_harmony_fix.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "kernel-check", "--library", library], capture_output=True)
    assert done.returncode == 2 and f"The kernel was not checked: {reason}" in done.stdout.decode()


@pytest.mark.slow
@kernels.on_upstream_source
def test_upstreams_kernel_is_wrong_until_it_is_edited(gpu, install):
    install(kernels.upstream_mha(), headers=headers_for(kernels.UPSTREAM_XQA))
    result = harmony("kernel-check")
    assert result.exit_code == 0 and "the stock kernel is wrong, and the edited kernel is right" in result.stdout
