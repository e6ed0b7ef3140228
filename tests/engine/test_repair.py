import ctypes
import mmap
from pathlib import Path

import pytest

from support import kernels, nvrtc
from support.needs import needs
from trtllm_harmony_fix.hooks.in_worker import kernel_repair
from trtllm_harmony_fix.hooks.patcher import Patcher
from trtllm_harmony_fix.kernel import memory
from trtllm_harmony_fix.kernel.edits import CannotEdit, Change, load_edits, minified
from trtllm_harmony_fix.trtllm.lookup import DoesNotFit

pytestmark = needs(programs=["gcc"])


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Builds and loads a library. Those of other tests stay mapped, so hide them."""
    everything = memory.mappings
    monkeypatch.setattr(memory, "mappings", lambda: [m for m in everything() if str(tmp_path) in m.path or not m.path])

    def load(source, name="libtensorrt_llm.so"):
        ctypes.CDLL(library := kernels.build_library(tmp_path / name, source))
        return library

    return load


def permissions():
    return {page: m.permissions for m in memory.mappings() if m.path for page in range(m.start, m.end, mmap.PAGESIZE)}


def test_every_copy_is_edited_in_memory_alone(load):
    source = kernels.mha() + kernels.WINDOW_STATEMENT
    libraries = [load(source), load(source, "libnvinfer_plugin_tensorrt_llm.so.10")]
    on_disk, before, patcher = [library.read_bytes() for library in libraries], permissions(), Patcher()
    assert kernel_repair.obstacle_here() is None and kernels.source_in_memory(libraries[0]) == source.encode()
    kernel_repair.install(patcher)
    kernel_repair.install(patcher)
    for library in libraries:
        edited = kernels.source_in_memory(library).decode()
        assert (len(edited), edited.count("\n")) == (len(source), source.count("\n"))
        assert "[SPEC_DEC?srcOffset%headGrpSize:srcOffset]" in edited and "idxHeadTokenInGrp" not in edited[-90:]
    assert [library.read_bytes() for library in libraries] == on_disk and permissions() == before
    assert kernel_repair.edited == {"sinks", "window"}
    patcher.undo()
    assert kernels.source_in_memory(libraries[1]) == source.encode() and not kernel_repair.edited


@kernels.on_upstream_source
def test_both_edits_fit_upstreams_own_source(load):
    library, patcher = load(source := kernels.upstream_mha()), Patcher()
    kernel_repair.install(patcher)
    names, edited = set(kernel_repair.edited), kernels.source_in_memory(library)
    patcher.undo()
    assert names == {"sinks", "window"} and [edit.state(edited) for edit in load_edits()] == ["fixed", "fixed"]
    assert (len(edited), edited.count(b"\n")) == (len(source.encode()), source.count("\n"))
    expected = (
        source.replace("actualQSeqLen + 1 + idxHeadTokenInGrp;", "actualQSeqLen + 1;")
        .replace("if (srcOffset < headGrpSize)", "if (SPEC_DEC || srcOffset < headGrpSize)")
        .replace("attentionSinks[srcOffset]", "attentionSinks[SPEC_DEC ? srcOffset % headGrpSize : srcOffset]")
    )
    assert minified(edited) == minified(expected.encode())


@pytest.mark.parametrize("spoil", [kernels.with_another_hash, lambda s: s + kernels.WINDOW_STATEMENT.replace("1", "2")])
def test_one_edit_that_does_not_fit_in_one_copy_stops_them_all(load, spoil):
    sound = load(kernels.mha(), "liba_tensorrt_llm.so")
    load(spoil(kernels.mha()), "libz_tensorrt_llm.so")
    with pytest.raises(DoesNotFit, match="another hash"):
        kernel_repair.install(Patcher())
    assert kernels.source_in_memory(sound) == kernels.mha().encode()


def test_nothing_to_edit_is_reported(load):
    with pytest.raises(DoesNotFit, match="no library"):
        kernel_repair.install(Patcher())


def test_an_edit_across_two_64_kib_pages(monkeypatch):
    size, calls, protect = 1 << 16, [], memory._protect
    monkeypatch.setattr(memory, "_protect", lambda *arguments: calls.append(arguments) or protect(*arguments))
    area = mmap.mmap(-1, 4 * size, flags=mmap.MAP_PRIVATE)
    edge = (ctypes.addressof(ctypes.c_char.from_buffer(area)) // size + 2) * size
    protect(edge - size, 2 * size, mmap.PROT_READ | mmap.PROT_EXEC)
    memory.overwrite([Change(edge - 2, b"\0" * 4, b"abcd")], page_size=size)
    assert ctypes.string_at(edge - 2, 4) == b"abcd"
    assert {(page, length) for page, length, _ in calls} == {(edge - size, size), (edge, size)}
    assert all(protection & mmap.PROT_EXEC for _, _, protection in calls)


def test_a_shared_mapping_is_never_written(tmp_path):
    Path(tmp_path, "file").write_bytes(b"old!")
    with Path(tmp_path, "file").open("r+b") as file:
        address = ctypes.addressof(ctypes.c_char.from_buffer(area := mmap.mmap(file.fileno(), 4)))
    with pytest.raises(CannotEdit, match="mapped shared"):
        memory.overwrite([Change(address, b"old!", b"new!")])
    assert area[:] == b"old!"


@needs(paths=[nvrtc.CUDA / "include" / "nvrtc.h"])
@pytest.mark.parametrize(("multi_token", "changes"), [(True, True), (False, False)])
@pytest.mark.slow
def test_nvrtc_compiles_another_multi_token_kernel_and_the_same_single_token_one(load, multi_token, changes):
    library, patcher = load(kernels.mha()), Patcher()

    def compiled():
        return nvrtc.compile_kernel(
            kernels.without_launcher(kernels.source_in_memory(library)), kernels.XQA, multi_token=multi_token
        )

    before = compiled()
    kernel_repair.install(patcher)
    after = compiled()
    patcher.undo()
    assert before.startswith(b"\x7fELF") and (before != after) == changes
