"""`doctor` shows the plan that a start carries out."""

import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

from cpu_rig.kernel import OF_THE_TREE, with_library
from support import hosts
from support.commands import harmony
from support.harmony import SOUND_CALL
from support.loopback import free_port
from trtllm_harmony_fix.base.catalogue import FEATURES

pytestmark = pytest.mark.slow
DOCTOR = [str(Path(hosts.OURS[0]).with_name("trtllm-harmony")), "doctor"]
MODEL = hosts.TESTS / "rig" / "model"
NEEDS_EVERY_HOOK = (
    "enable_chunked_prefill: true\nkv_cache_config: {enable_block_reuse: true}\nnum_postprocess_workers: 1\n"
)
MAKE_UNFIT = """
from trtllm_harmony_fix.base.catalogue import FEATURES
from trtllm_harmony_fix.trtllm.names import PLACES
PLACES["gone"] = ("llmapi.llm:Gone",)
for name in {names!r}:
    object.__setattr__(FEATURES[name], "needs", ("gone",))
"""
# Each of these changes the rest of the plan, so it gets a start of its own. Without the last two there is no start.
ALONE = {"worker-entry", "worker-setup", "kernel-repair", "draft-budget", "server", "llm"}
OTHERS = [name for name in FEATURES if name not in ALONE]
CASES = {
    "repair": ([], [], True),
    "no-speculation": (["--harmony-engine", "no-speculation"], [], False),
    "stock": (["--harmony-engine", "stock"], [], True),
    "skip-all": (["--harmony-skip", "all"], [], False),
    "skip-worker-entry": (["--harmony-skip", "worker-entry"], [], False),
    "skip-kernel-repair": (["--harmony-skip", "kernel-repair"], [], False),
    "skip-draft-budget": (["--harmony-skip", "draft-budget"], [], True),
    "skip-others": (["--harmony-skip", ",".join(n for n in OTHERS if FEATURES[n].can_be_skipped)], [], True),
    "unfit-worker-entry": ([], ["worker-entry"], False),
    "unfit-worker-setup": ([], ["worker-setup"], False),
    "unfit-kernel-repair": ([], ["kernel-repair"], False),
    "unfit-draft-budget": ([], ["draft-budget"], False),
    "unfit-others": ([], [name for name in OTHERS if name != "rehearsal"], True),
}


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.parametrize(("flags", "unfit", "speculates"), CASES.values(), ids=CASES)
def test_doctors_plan_is_the_one_in_the_status_and_is_carried_out(host, tmp_path, flags, unfit, speculates):
    env = hosts.in_every_process(host, tmp_path, MAKE_UNFIT.format(names=unfit))
    with hosts.serve(host, "--harmony-per-request", *flags, env=env, yaml=NEEDS_EVERY_HOOK) as server:
        arguments, variables = server.process.args[1:], psutil.Process(server.process.pid).environ()
        doctor = subprocess.run([*DOCTOR, "--json", *arguments], env=variables, capture_output=True, text=True)
        status = hosts.status(server)
        plan = json.loads(doctor.stdout)["plan"]
        assert plan == status["plan"] and (plan["speculation"] is not None) == speculates

        server.chat(marker := server.script(first=SOUND_CALL))
        entry = hosts.eventually(lambda: server.engine_requests(marker))[0]
        assert (entry["steps"] < entry["generated"]) == speculates
        assert entry["kernel_is_edited"] == (plan["kernel"]["action"] == "repair")
        planned = {
            name for name, hook in plan["hooks"].items() if (hook["kind"], hook["state"]) == ("worker", "applied")
        }
        assert planned == {name for worker in status["workers"] for name in worker["hooks"]}
        assert all(hook["state"] == "unfit" for name, hook in plan["hooks"].items() if name in unfit)
        assert "front-ends" not in plan["hooks"]
        if unfit == ["draft-budget"]:
            assert "draft-budget (unfit)" in harmony("status", server.url).stdout


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
@pytest.mark.parametrize(
    ("flags", "unfit", "status"),
    [
        (["--harmony-recipe", "gpt-oss-120b"], [], 0),
        (["--config", "EAGLE"], [], 0),
        (["--config", "EAGLE", "--harmony-engine", "stock"], [], 1),
        (["--config", "EAGLE"], ["llm"], 1),
        ([], ["server"], 1),
    ],
    ids=["kernel-not-in-use", "repaired", "left-defective", "too-late-to-repair", "no-guard"],
)
def test_doctor_exits_0_where_the_start_would_be_sound(host, tmp_path, flags, unfit, status):
    (options := tmp_path / "o.yml").write_text((MODEL.parent / "eagle3.yml").read_text().replace("MODEL", str(MODEL)))
    env = os.environ | hosts.environment(host, **hosts.in_every_process(host, tmp_path, MAKE_UNFIT.format(names=unfit)))
    command = [*DOCTOR, MODEL, "--port", str(free_port()), *(options if flag == "EAGLE" else flag for flag in flags)]
    done = subprocess.run(command, env=env | with_library(env, OF_THE_TREE), capture_output=True, text=True)
    assert done.returncode == status and ("\nerror" in f"\n{done.stdout}") == bool(unfit), done.stdout


@pytest.mark.parametrize("host", [hosts.REAL])
@pytest.mark.parametrize(("mode", "fraction", "host_cache"), [("repair", 0.7, 0), ("stock", 0.9, None)])
def test_the_real_engine_gets_the_memory_that_the_plan_leaves_it(host, mode, fraction, host_cache):
    with hosts.serve(host, "--harmony-engine", mode) as server:
        log = server.log()
    assert f"free_gpu_memory_fraction={fraction} " in log.replace(",", " ") and f"host_cache_size={host_cache}" in log
    assert ("free_gpu_memory_fraction is set to 0.7" in log) == (mode == "repair")


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"TRTLLM_NO_USAGE_STATS": "0"}, "0")])
def test_usage_statistics_are_off_unless_the_user_has_spoken(given, expected, monkeypatch):
    monkeypatch.delenv("TRTLLM_NO_USAGE_STATS", raising=False)
    program = "import os, trtllm_harmony_fix; trtllm_harmony_fix.apply(); print(os.environ['TRTLLM_NO_USAGE_STATS'])"
    assert hosts.python("B", program, **given).stdout.split()[-1] == expected
