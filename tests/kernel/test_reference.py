"""The right answers must themselves be right."""

import subprocess
import sys

import numpy as np
import pytest

from support.needs import needs
from trtllm_harmony_fix.kernel.check.cases import CASES, AttentionCase, errors_by_token, inputs_of, plain_attention
from trtllm_harmony_fix.kernel.check.formats import from_bf16, from_fp8, to_bf16, to_fp8


@pytest.mark.parametrize(("window", "sinks"), [(True, True), (True, False), (False, True)])
def test_with_equal_scores_it_is_the_mean_of_the_window_and_a_sink_of_nothing(window, sinks):
    inputs = inputs_of(case := AttentionCase(3, (5, 127), window, sinks))
    inputs.queries[:], inputs.sinks[:] = 0, np.log(np.arange(1, 17)).reshape(2, 8)
    for pages in inputs.pages[:, 1]:  # each value is its position
        inputs.pool[pages] = to_bf16(np.arange(32 * len(pages))).reshape(-1, 1, 32, 1)
    output = plain_attention(case, inputs)
    for request, token, position in [(0, 0, 5), (1, 0, 127), (1, 2, 129)]:
        seen = range(position + 1)[-128 if window else 0 :]
        expected = sum(seen) / (len(seen) + sinks * np.arange(1, 17).reshape(2, 8, 1))
        assert np.allclose(output[request, token], expected)


@pytest.mark.slow
@needs(modules=["torch"])
def test_the_number_formats_are_torchs():
    import torch

    for decode, encode, bits, dtype in [
        (from_fp8, to_fp8, np.arange(256, dtype=np.uint8), torch.float8_e4m3fn),
        (from_bf16, to_bf16, np.arange(65536, dtype=np.uint16), torch.bfloat16),
    ]:
        values = torch.from_numpy(bits).view(dtype).float().numpy()
        assert np.array_equal(decode(bits), values, equal_nan=True)
        assert (decode(encode(numbers := values[~np.isnan(values)])) == numbers).all()


def test_one_wrong_head_shows_at_its_token():
    output = (expected := np.ones((2, 3, 2, 8, 64))).copy()
    output[1, 1, 1, 7] *= 1.5
    output[0, 2, 0, 0, 0] = np.nan
    assert errors_by_token(output, expected) == (0, 0.5, np.inf)


def test_the_cases_have_every_length_of_step_and_their_own_names():
    assert {case.tokens for case in CASES} == set(range(2, 9)) and len(set(map(str, CASES))) == len(CASES)


@pytest.mark.slow
def test_the_commands_start_without_numpy():
    code = (
        "import sys; sys.modules['numpy'] = sys.modules['cuda'] = None; from trtllm_harmony_fix.cli import main, serve"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
