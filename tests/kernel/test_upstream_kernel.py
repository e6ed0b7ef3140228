"""TensorRT-LLM's own kernel, compiled as for a DGX Spark and run on the CPU."""

import pytest

pytest.importorskip("cuda.bindings", reason="needs cuda-bindings; see scripts/test --all")

from support import kernels
from support.ptx import Interpreter
from trtllm_harmony_fix.kernel.check.cases import EACH_DEFECT, NEITHER_DEFECT, SPLIT_CASES, AttentionCase
from trtllm_harmony_fix.kernel.check.compiler import to_cubin, to_ptx
from trtllm_harmony_fix.kernel.check.launch import require_known_signature
from trtllm_harmony_fix.kernel.check.result import TOLERANCE
from trtllm_harmony_fix.kernel.check.run import check, measure
from trtllm_harmony_fix.kernel.check.sources import headers_for
from trtllm_harmony_fix.kernel.edits import changed, changes_for

pytestmark = [kernels.on_upstream_source, pytest.mark.slow]


def measured(source, cases):
    return measure(Interpreter(), source, headers_for(kernels.UPSTREAM_XQA), cases)


def with_edits(*names):
    source = kernels.upstream_mha().encode()
    return changed(source, [changes_for(source)[name] for name in names])


def test_the_stock_kernel_agrees_where_neither_defect_applies():
    assert measured(with_edits(), NEITHER_DEFECT).agrees


@pytest.mark.parametrize(
    ("edits", "wrong_tokens"),
    [
        ((), [[1, 2, 3, 5], [4, 5], [1, 2, 3, 4, 5]]),
        (("sinks",), [[], [4, 5], [4, 5]]),
        (("window",), [[1, 2, 3, 5], [], [1, 2, 3, 5]]),
        (("sinks", "window"), [[], [], []]),
    ],
)
def test_each_edit_cures_its_own_defect(edits, wrong_tokens):
    by_case = measured(with_edits(*edits), EACH_DEFECT).errors.values()
    assert [[token for token, error in enumerate(errors) if error > TOLERANCE] for errors in by_case] == wrong_tokens


def test_a_fault_in_the_merging_of_blocks_shows_only_on_several():
    edited = with_edits("sinks", "window")
    spoilt = edited.replace(b"addAttentionSinks(mergedRowSum,", b"if (false) addAttentionSinks(mergedRowSum,")
    assert measured(edited, SPLIT_CASES).agrees
    assert measured(spoilt, EACH_DEFECT[:1]).agrees and not measured(spoilt, SPLIT_CASES[-1:]).agrees


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("sm", [80, 86, 89, 90, 121])
def test_the_edited_kernel_builds_for_each_gpu_that_runs_it(sm, fp8):
    source = with_edits("sinks", "window")
    require_known_signature(source, ptx := to_ptx(source, headers_for(kernels.UPSTREAM_XQA), sm, fp8=fp8))
    assert to_cubin(ptx, sm).startswith(b"\x7fELF")


def test_the_edited_kernel_is_right_for_15_drafts_and_no_more():
    cases = [AttentionCase(tokens, (176,), kv_heads=1) for tokens in (16, 17)]
    fifteen, sixteen = measured(with_edits("sinks", "window"), cases).errors.values()
    assert max(fifteen) < TOLERANCE < sixteen[-1]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("int32_t(tok0SeqLen) - ", "int32_t(tok0SeqLen) + 1 - "),
        ("attentionSinks + headGrpSize * idxHeadGrp", "attentionSinks"),
        ("* rsqrtf(validElemsPerHead)", "* rsqrtf(validElemsPerHead + 4)"),
    ],
)
def test_a_kernel_spoiled_in_another_way_does_not_agree_once_edited(old, new):
    source = kernels.upstream_mha().replace(old, new).encode()
    result = check(Interpreter(), source, headers_for(kernels.UPSTREAM_XQA), [AttentionCase(2, (200,))])
    assert result.edits == ("sinks", "window") and not result.edited.agrees
    assert list(result.lines())[-1].endswith("edited kernel is wrong. Start with --harmony-engine no-speculation.")
