"""A start that is to edit the kernel checks the edit first, in a child process. The driver there is the mock."""

import pytest

pytest.importorskip("cuda.bindings", reason="needs cuda-bindings; see scripts/test --all")

from support import hosts, kernels
from support.harmony import SOUND_CALL, TOOLS
from support.needs import needs
from trtllm_harmony_fix.kernel.check.sources import headers_for

pytestmark = [pytest.mark.slow, needs(programs=["gcc"])]
WITH_THE_MOCK_DRIVER = """
import os, pathlib, sys, time
if "base.child" in " ".join(sys.orig_argv):
    sys.path.append({tests!r})
    from support.mock_driver import Library, MockDriver
    from trtllm_harmony_fix.kernel.check import cases, compiler, driver, run

    library = Library(pathlib.Path(__file__).parent)
    library.driver = gpu = MockDriver()

    def to_cubin(ptx, sm):
        gpu.ptx_of[cubin := compiler.to_cubin(ptx, sm)] = ptx
        return cubin

    driver.to_cubin = to_cubin
    run.cases_for = lambda source: [cases.NEITHER_DEFECT[0], cases.AttentionCase(2, (200,))]  # the interpreter is slow
    {trouble}
"""
HASTY = "from trtllm_harmony_fix.app import survey; survey.KERNEL_CHECK_SECONDS = 1\n"


def start(folder, source, headers, trouble="", **options):
    """Whether it speculated, on an edited kernel or not; the kernel's status; and the log."""
    env = kernels.host_with_kernel(folder, source)
    kernels.build_library(folder / "tensorrt_llm" / "libs" / "libtensorrt_llm.so", source, headers)
    (site := folder / "site").mkdir()
    env = hosts.in_every_process("B", site, WITH_THE_MOCK_DRIVER.format(tests=str(hosts.TESTS), trouble=trouble), **env)
    with hosts.serve("B", env=env, **options) as server:
        server.chat(marker := server.script(first=SOUND_CALL), tools=TOOLS)
        (entry,), status = server.engine_requests(marker), hosts.status(server)
        is_edited = bool(status["workers"][0]["edited"])
        return (entry["steps"] < entry["generated"], is_edited), status["kernel"], server.log()


@kernels.on_upstream_source
@pytest.mark.parametrize(
    ("old", "new", "speculates", "is_verified", "says"),
    [
        ("", "", True, True, "On Mock GB10 the edited kernel is right"),
        ("attentionSinks + headGrpSize * idxHeadGrp", "attentionSinks", False, None, "the edited kernel is wrong"),
        ("* rsqrtf(validElemsPerHead)", "* rsqrtf(validElemsPerHead + 32)", True, False, "neither defect touches"),
    ],
    ids=["right", "wrong", "wrong-without-a-defect"],
)
def test_the_verdict_on_upstreams_kernel(tmp_path, old, new, speculates, is_verified, says):
    done, kernel, log = start(tmp_path, kernels.upstream_mha().replace(old, new), headers_for(kernels.UPSTREAM_XQA))
    assert done == (speculates, speculates) and says in log
    assert kernel["check"]["checked"] and kernel.get("verified_on_gpu") is is_verified


@pytest.mark.parametrize(
    ("trouble", "says"),
    [
        ("gpu.failures['cuInit'] = 'NO_DEVICE'", "no GPU can be used here"),
        ("os.abort()", "the check ended with status -6"),
        ("time.sleep(99)", "the check gave no answer in 1 seconds"),
    ],
)
def test_a_check_that_cannot_run_says_why_and_the_start_goes_on(tmp_path, trouble, says):
    program = HASTY * ("sleep" in trouble) + "from trtllm_harmony_fix.cli.serve import main; main()"
    command = [hosts.STOCK[0], "-c", program]
    done, kernel, log = start(tmp_path, kernels.mha(), headers_for(kernels.XQA), trouble, command=command)
    assert done == (True, True) and says in kernel["check"]["reason"] and says in log
    assert kernel["verified_on_gpu"] is False
