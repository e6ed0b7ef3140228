"""Compiles a source, runs the cases on a device, and measures the errors."""

from collections.abc import Mapping, Sequence

from ..edits import CannotEdit, changed, changes_for
from .cases import CASES, NEITHER_DEFECT, SPLIT_CASES, AttentionCase, errors_by_token, inputs_of, plain_attention
from .compiler import to_ptx
from .launch import Device, attention_on, require_known_signature
from .result import TOLERANCE, KernelComparison, Measurement
from .sources import KernelSource


def cases_for(source: KernelSource) -> Sequence[AttentionCase]:
    """The cases for this source.

    Those with several thread blocks are left out if its release never launches several.
    """
    return (*CASES, *SPLIT_CASES) if source.may_split else CASES


def check(
    device: Device, source: bytes, headers: Mapping[str, bytes], cases: Sequence[AttentionCase] = CASES
) -> KernelComparison:
    try:
        changes, obstacle = changes_for(source), None
    except CannotEdit as error:
        changes, obstacle = {}, str(error)
    stock = measure(device, source, headers, cases)
    edited = measure(device, changed(source, changes.values()), headers, cases) if changes else stock
    controls = [stock.errors[str(case)] for case in cases if case in NEITHER_DEFECT]
    controls_agree = all(max(errors) <= TOLERANCE for errors in controls)
    ran_several_blocks = any(case.blocks > 1 for case in cases)
    return KernelComparison(device.name, stock, edited, tuple(changes), obstacle, ran_several_blocks, controls_agree)


def measure(
    device: Device, source: bytes, headers: Mapping[str, bytes], cases: Sequence[AttentionCase] = CASES
) -> Measurement:
    builds: dict[bool, str] = {}
    errors = {}
    for case in cases:
        if case.fp8 not in builds:
            builds[case.fp8] = to_ptx(source, headers, device.sm, fp8=case.fp8)
            require_known_signature(source, builds[case.fp8])
        inputs = inputs_of(case)
        output = attention_on(device, builds[case.fp8], case, inputs)
        errors[str(case)] = errors_by_token(output, plain_attention(case, inputs))
    return Measurement(errors)
