import dataclasses
import json
import re
import subprocess
import sys
import tracemalloc

import pytest

from support import kernels
from support.commands import harmony
from support.needs import needs
from trtllm_harmony_fix.kernel import scan
from trtllm_harmony_fix.kernel.diagnosis import diagnose
from trtllm_harmony_fix.kernel.gpu import Gpu

pytestmark = needs(programs=["gcc"])
EAGLE = {"speculative_config": {"decoding_type": "Eagle"}}
BOTH_FIXED = kernels.WINDOW_STATEMENT.replace(" + idxHeadTokenInGrp;", "; // no idxHeadTokenInGrp")


@pytest.mark.parametrize(
    ("change", "sinks", "window", "repairable"),
    [
        (str, "defective", "absent", True),
        (lambda source: source + kernels.WINDOW_STATEMENT, "defective", "defective", True),
        (lambda source: kernels.fixed(source) + BOTH_FIXED, "fixed", "fixed", None),
        (lambda source: source.replace("addAttentionSinks", "other"), "unknown", "absent", None),
        (kernels.with_another_hash, "defective", "absent", False),
        (lambda source: source + kernels.WINDOW_STATEMENT * 2, "defective", "defective", False),
        (lambda source: source.replace("srcOffset < headGrpSize", "rewritten()"), "unknown", "absent", None),
        (lambda source: re.sub("(?i)sink", "bias", source), "absent", "absent", None),
        (kernels.half_fixed, "defective", "absent", False),
        (lambda source: source.replace("cacheSeqLen - slidingWinSize", "windowStart()"), "defective", "unknown", False),
        (lambda source: kernels.fixed(source) + BOTH_FIXED.replace("+ 1;", "+ 1 + row;"), "fixed", "unknown", None),
        (lambda source: source + BOTH_FIXED + kernels.WINDOW_STATEMENT, "defective", "defective", False),
        (lambda source: "", "unknown", "unknown", None),
    ],
)
def test_doctor_judges_each_defect(tmp_path, change, sinks, window, repairable):
    result = harmony("doctor", "--json", "--library", kernels.build_library(tmp_path / "lib.so", change(kernels.mha())))
    kernel = json.loads(result.stdout)["kernel"]
    assert (kernel["sinks"], kernel["window"], kernel["repairable"]) == (sinks, window, repairable)
    assert result.exit_code == (sinks == "defective") and "18141" in kernel["note"]
    assert "tensorrt_llm" not in sys.modules


ONE_BRANCH = "bool use = {}; if (use) {{ int head = {}; float sink = attentionSinks[head]; rescale(sink); }}"
ALL_ROWS, BY_HEAD = "SPEC_DEC ? row < warpTile.y : row < headGrpSize", "SPEC_DEC ? row % headGrpSize : row"
TWO_BRANCHES = """if constexpr (SPEC_DEC)
    {{ if (row < {}) {{ int head = row % headGrpSize; add(attentionSinks[head]); }} }}
    else if (row < headGrpSize) {{ add(attentionSinks[row]); }}"""


@pytest.mark.parametrize(
    ("body", "sinks"),
    [
        (ONE_BRANCH.format(ALL_ROWS, BY_HEAD), "fixed"),
        (TWO_BRANCHES.format("warpTile.y"), "fixed"),
        ("if (row < rows) add(attentionSinks[(first + row) % headGrpSize]); else if (row < headGrpSize) f();", "fixed"),
        (ONE_BRANCH.format("row < headGrpSize", BY_HEAD), "unknown"),
        (ONE_BRANCH.format("SPEC_DEC ? row < headGrpSize : row < warpTile.y", BY_HEAD), "unknown"),
        (ONE_BRANCH.format(ALL_ROWS, "row"), "unknown"),
        (ONE_BRANCH.format(ALL_ROWS, "SPEC_DEC ? row : row % headGrpSize"), "unknown"),
        (TWO_BRANCHES.format("headGrpSize"), "defective"),
    ],
)
def test_the_later_wordings_of_the_fix_are_known_and_their_halves_are_not(tmp_path, body, sinks):
    """The shapes after upstream's PR 19220, where the function also returns each row's new scale."""
    function = f"ThrdRegRowMax addAttentionSinks(ThrdRegRowMax& sum) {{\n row = warp_size * i + laneId(); {body}\n}}"
    library = kernels.build_library(tmp_path / "lib.so", function + BOTH_FIXED)
    assert diagnose([library], None, None).defects == {"sinks": sinks, "window": "fixed"}


@kernels.on_upstream_source
@pytest.mark.parametrize(
    ("old", "new", "sinks", "window", "repairable"),
    [
        ("", "", "defective", "defective", True),
        ("tok0SeqLen = cacheSeqLen", "tok0SeqLen\n  =cacheSeqLen ", "defective", "defective", True),
        ("void addAttentionSinks(\n", "void addAttentionSinks (", "defective", "defective", True),
        ("tok0SeqLen", "firstSeqLen", "defective", "unknown", False),
        ("ThrdRegRowMax& globalRowSum", "auto& globalRowSum", "unknown", "defective", False),
        ("+ 1 + idxHeadTokenInGrp;", "+ 1 + rowOffset;", "defective", "unknown", False),
        ("+ 1 + idxHeadTokenInGrp;", "+ 1; // + idxHeadTokenInGrp", "defective", "fixed", True),
    ],
)
def test_a_change_to_upstreams_own_source_never_hides_a_defect(tmp_path, old, new, sinks, window, repairable):
    source = kernels.upstream_mha()
    assert old in source
    kernel = diagnose([kernels.build_library(tmp_path / "lib.so", source.replace(old, new))], None, None).to_json()
    assert (kernel["sinks"], kernel["window"], kernel["repairable"]) == (sinks, window, repairable)


@pytest.mark.parametrize(("drafts", "repairable"), [(None, True), (15, True), (16, False)])
def test_a_draft_too_long_for_the_edited_kernel_is_an_obstacle(tmp_path, drafts, repairable):
    library = kernels.build_library(tmp_path / "lib.so", kernels.mha())
    kernel = diagnose([library], None, {"speculative_config": {"max_draft_len": drafts}}).to_json()
    assert kernel["repairable"] == repairable and (repairable or "max_draft_len is 16" in kernel["obstacle"])


def test_a_diagnosis_cannot_be_changed():
    diagnosis = diagnose([], None, None)
    with pytest.raises(dataclasses.FrozenInstanceError):
        diagnosis.obstacle = "none"
    with pytest.raises(TypeError):
        diagnosis.defects["sinks"] = "fixed"
    assert not diagnosis.is_harmless


def test_a_large_file_is_read_in_little_memory_and_across_chunk_edges(tmp_path):
    source = kernels.mha().encode()
    offset = 64 * scan._CHUNK - source.index(scan._SEARCH_STRING) - 5
    with (tmp_path / "large.so").open("wb") as file:
        file.seek(offset)
        file.write(source)
    tracemalloc.start()
    found = scan.sources_in(tmp_path / "large.so")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == ((offset, source),) and peak < 16 << 20


def test_device_code_is_skipped_and_the_rest_is_not(tmp_path):
    library = kernels.build_library(tmp_path / "lib.so", kernels.mha())
    (tmp_path / "fatbin").write_text(kernels.fixed(kernels.mha()))
    subprocess.run(["objcopy", "--add-section", f".nv_fatbin={tmp_path / 'fatbin'}", library], check=True)
    assert [source.text.decode() for source in scan.sources_in(library)] == [kernels.mha()]


@pytest.mark.parametrize("content", [b"", b"\x7fELF\x02\x01" + b"\xff" * 200])
def test_a_file_that_is_no_library_is_unknown(tmp_path, content):
    (tmp_path / "lib.so").write_bytes(content)
    assert diagnose([tmp_path / "lib.so"], None, None).defects == {"sinks": "unknown", "window": "unknown"}
    assert harmony("doctor", "--library", tmp_path / "missing.so").exit_code == 2


@pytest.mark.parametrize(
    ("sm", "settings", "in_use"),
    [
        (121, EAGLE, True),
        (89, EAGLE, True),
        (90, EAGLE, True),
        (90, EAGLE | {"kv_cache_config": {"dtype": "fp8"}}, False),
        (121, EAGLE | {"kv_cache_config": {"dtype": "fp8"}}, True),
        (100, EAGLE, False),
        (121, {}, False),
        (121, EAGLE | {"attn_backend": "FLASHINFER"}, False),
        (121, {"speculative_config": {"eagle3_one_model": False}}, None),
        (None, EAGLE, None),
    ],
)
def test_whether_the_kernel_is_in_use(sm, settings, in_use):
    assert diagnose([], sm and Gpu("GPU", sm), settings).in_use is in_use
