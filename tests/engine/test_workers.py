"""From the launcher's flags to the source that each rank would compile."""

import contextlib
import socket

import psutil
import pytest

from support import hosts, kernels
from support.harmony import NAMELESS_CALL, SOUND_CALL, TOOLS, WANTS_ROME
from support.needs import needs

pytestmark = [pytest.mark.slow, needs(programs=["gcc"])]
real_mpi = needs(modules=["mpi4py"], programs=["mpirun"])


def edited_ranks(folder):
    return sorted(int(path.stem[-1]) for path in folder.glob("compiled-*") if "SPEC_DEC?srcOffset" in path.read_text())


def speculates(server):
    server.chat(marker := server.script(first=SOUND_CALL), tools=TOOLS)
    (entry,) = server.engine_requests(marker)
    return entry["steps"] < entry["generated"]


def salts_of_a_resume(server):
    server.chat(marker := server.script(first=NAMELESS_CALL, **WANTS_ROME), tools=TOOLS)
    hosts.eventually(lambda: len(server.engine_requests(marker)) == 2)
    return {entry["salt"] is not None for entry in server.engine_requests(marker) if entry["prefix"]}


@pytest.mark.parametrize(
    ("launch", "ranks"),
    [
        ("in-process", 1),
        *(pytest.param(*mode, marks=real_mpi) for mode in [("spawn", 1), ("spawn", 2), ("siblings", 2)]),
    ],
)
def test_every_rank_edits_its_kernel_and_reports(tmp_path, launch, ranks):
    env = kernels.host_with_kernel(tmp_path, kernels.mha(), STANDIN_LAUNCH=launch)
    beside = hosts.siblings(tmp_path, env) if launch == "siblings" else contextlib.nullcontext()
    with beside, hosts.serve("B", "--tp_size", str(ranks), "--harmony-skip", "sampler-audit", env=env) as server:
        status = hosts.status(server)
        assert edited_ranks(tmp_path) == [worker["rank"] for worker in status["workers"]] == list(range(ranks))
        for worker in status["workers"]:
            assert worker["hooks"] == {"kernel-repair": {"state": "applied", "detail": ""}}
            assert (worker["pid"] == server.process.pid) == (launch == "in-process")
        kernel = status["kernel"]
        assert (kernel["sinks"], kernel["window"], kernel["verified_on_gpu"]) == ("edited", "absent", False)
        assert speculates(server) and salts_of_a_resume(server) == {False} and "never reported" not in server.log()


@real_mpi
def test_a_rank_without_the_package_still_starts_and_is_named(tmp_path):
    env = kernels.host_with_kernel(tmp_path, kernels.mha(), STANDIN_LAUNCH="siblings")
    with hosts.siblings(tmp_path, env, STANDIN_BARE_RANK="1"), hosts.serve("B", "--tp_size", "2", env=env) as server:
        status = hosts.status(server)
        assert (edited_ranks(tmp_path), status["silent_ranks"], status["kernel"]["sinks"]) == ([0], [1], "defective")
        assert "Engine rank 1 never reported" in server.log() and "on every node" in server.log()
        assert f"{socket.gethostname()} (rank 1) starts without trtllm-harmony-fix" in server.log()


@pytest.mark.slow
@real_mpi
def test_a_rank_on_another_machine_reports_over_mpi_and_no_port_is_opened(tmp_path):
    env = kernels.host_with_kernel(tmp_path, kernels.mha(), STANDIN_LAUNCH="siblings")
    with hosts.siblings(tmp_path, env, STANDIN_FAR_RANK="1"), hosts.serve("B", "--tp_size", "2", env=env) as server:
        status = hosts.status(server)
        assert (edited_ranks(tmp_path), status["silent_ranks"], status["kernel"]["sinks"]) == ([0, 1], [], "edited")
        assert [worker["audit"] is None for worker in status["workers"]] == [False, True]
        ports = {one.laddr.port for one in psutil.Process(server.process.pid).net_connections()}
        assert ports == {server.http.base_url.port}


@pytest.mark.parametrize(
    ("change", "flags", "env", "speculation", "says"),
    [
        (kernels.with_another_hash, [], {}, False, "has another hash. Starting without speculation"),
        (str, [], {"TRTLLM_ENABLE_XQA_JIT": "0"}, False, "precompiled kernels"),
        (str, ["--harmony-skip", "worker-entry"], {}, False, "nothing reaches the engine's worker"),
        (kernels.fixed, ["--harmony-engine", "no-speculation"], {}, False, "as --harmony-engine asks"),
        (str, ["--harmony-engine", "stock"], {}, True, "left as it is, as asked"),
        (kernels.with_another_hash, [], {"capability": "10.0"}, True, "is not in use"),
        (kernels.fixed, [], {}, True, "needs no repair"),
        (lambda source: "", [], {}, True, "could not be judged"),
    ],
)
def test_where_nothing_is_edited(tmp_path, change, flags, env, speculation, says):
    with hosts.serve("B", *flags, env=kernels.host_with_kernel(tmp_path, change(kernels.mha()), **env)) as server:
        assert (speculates(server), edited_ranks(tmp_path)) == (speculation, []) and says in server.log()
        assert salts_of_a_resume(server) == {"left as it is" in server.log()}


def test_another_model_keeps_its_kernel(tmp_path):
    env = kernels.host_with_kernel(tmp_path, kernels.mha())
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with hosts.serve("B", env=env, model=tmp_path) as server:
        assert edited_ranks(tmp_path) == hosts.status(server)["workers"] == []


@pytest.mark.parametrize(("change", "status"), [(kernels.fixed, 200), (str, 400)])
def test_the_guard_lets_tools_through_only_on_a_kernel_known_to_be_fixed(tmp_path, change, status):
    env = kernels.host_with_kernel(tmp_path, change(kernels.mha()))
    with hosts.serve("B", "--harmony-skip", "chat", env=env) as server:
        assert server.chat("Hi", tools=TOOLS).status == status


def test_a_failed_warm_up_names_the_flag_that_turns_the_edit_off(tmp_path):
    env = kernels.host_with_kernel(tmp_path, kernels.mha(), STANDIN_WARM_UP_FAILS="1")
    with pytest.raises(RuntimeError, match=r"kernel edited.*--harmony-engine"), hosts.serve("B", env=env):
        pass
