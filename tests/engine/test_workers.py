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
CHANGE_THE_BATCH = {"finish-prefill", "draft-budget", "step-budget"}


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
    with (
        beside,
        hosts.serve("B", "--tp_size", str(ranks), "--harmony-skip", "sampler-audit,release-weights", env=env) as server,
    ):
        status = hosts.status(server)
        assert edited_ranks(tmp_path) == [worker["rank"] for worker in status["workers"]] == list(range(ranks))
        for worker in status["workers"]:
            assert worker["hooks"]["kernel-repair"] == {"state": "applied", "detail": ""}
            assert not worker["hooks"].keys() & {"sampler-audit", "release-weights"}
            assert (worker["pid"] == server.process.pid) == (launch == "in-process")
        kernel = status["kernel"]
        assert (kernel["sinks"], kernel["window"], kernel["verified_on_gpu"]) == ("edited", "absent", False)
        assert speculates(server) and salts_of_a_resume(server) == {False} and "never reported" not in server.log()


@real_mpi
def test_a_rank_without_the_package_stops_a_start_that_needs_its_repair(tmp_path):
    env = kernels.host_with_kernel(tmp_path, kernels.mha(), STANDIN_LAUNCH="siblings")
    stopped = pytest.raises(RuntimeError, match=r"exit status 1(?s:.*)rank 1 has not reported.*no-speculation")
    with hosts.siblings(tmp_path, env, STANDIN_BARE_RANK="1"), stopped, hosts.serve("B", "--tp_size", "2", env=env):
        pass


@real_mpi
@pytest.mark.parametrize(("change", "speculation"), [(kernels.fixed, True), (str, False)])
def test_where_it_has_nothing_to_repair_it_is_only_named(tmp_path, change, speculation):
    env = kernels.host_with_kernel(tmp_path, change(kernels.mha()), STANDIN_LAUNCH="siblings")
    serving = hosts.serve("B", "--tp_size", "2", env=env, speculation=speculation)
    with hosts.siblings(tmp_path, env, STANDIN_BARE_RANK="1"), serving as server:
        assert (hosts.status(server)["silent_ranks"], speculates(server)) == ([1], speculation)
        assert f"{socket.gethostname()} (rank 1) starts without trtllm-harmony-fix" in server.log()


@real_mpi
@pytest.mark.parametrize(("bare_rank", "hooks"), [("", CHANGE_THE_BATCH), ("1", set())])
def test_hooks_that_change_the_batch_are_on_every_rank_or_on_none(tmp_path, bare_rank, hooks):
    env = kernels.host_with_kernel(tmp_path, kernels.fixed(kernels.mha()), STANDIN_LAUNCH="siblings")
    yaml = "enable_chunked_prefill: true\nkv_cache_config: {enable_block_reuse: true}\n"
    serving = hosts.serve("B", "--tp_size", "2", env=env, yaml=yaml)
    with hosts.siblings(tmp_path, env, STANDIN_BARE_RANK=bare_rank), serving as server:
        workers = hosts.status(server)["workers"]
    applied = [worker["hooks"].keys() & CHANGE_THE_BATCH for worker in workers]
    assert applied == [hooks] * (1 if bare_rank else 2)


@real_mpi
@pytest.mark.parametrize("own", [str, kernels.fixed], ids=["defective", "fixed"])
def test_a_rank_whose_own_kernel_cannot_be_repaired_stops_the_start(tmp_path, own):
    env = kernels.host_with_kernel(tmp_path, own(kernels.mha()), STANDIN_LAUNCH="siblings")
    other = kernels.host_with_kernel(tmp_path / "other", kernels.with_another_hash(kernels.mha()))
    # The message names whichever rank reports first.
    stopped = pytest.raises(RuntimeError, match=r"exit status 1(?s:.*)rank [01] on \S+ has not repaired")
    with hosts.siblings(tmp_path, env | {"PYTHONPATH": other["PYTHONPATH"]}), stopped:
        hosts.serve("B", "--tp_size", "2", env=env).__enter__()


@real_mpi
def test_a_worker_in_its_own_process_reports_its_context_and_its_death_ends_the_server(tmp_path):
    env = kernels.host_with_kernel(tmp_path, kernels.mha(), STANDIN_LAUNCH="spawn")
    with hosts.serve("B", env=env, speculation=False, yaml="kv_cache_config: {max_tokens: 4000}\n") as server:
        status = hosts.status(server)
        assert status["context"] == {"tokens": 3999, "set_by": "KV cache"}
        psutil.Process(status["workers"][0]["pid"]).kill()
        assert server.process.wait(30) != 0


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
        (lambda source: "", [], {}, False, "could not be judged"),
        (lambda source: "", ["--harmony-engine", "stock"], {}, True, "left as it is, as asked"),
        (str, ["--harmony-skip", "kernel-repair"], {}, False, "Starting without speculation"),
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


@pytest.mark.parametrize("change", [kernels.fixed, str])
def test_the_guard_refuses_tools_under_speculation_whatever_the_kernel(tmp_path, change):
    env = kernels.host_with_kernel(tmp_path, change(kernels.mha()))
    with hosts.serve("B", "--harmony-skip", "chat", env=env) as server:
        assert server.chat("Hi", tools=TOOLS).status == 400


def test_a_failed_warm_up_names_the_flag_that_turns_the_edit_off(tmp_path):
    env = kernels.host_with_kernel(tmp_path, kernels.mha(), STANDIN_WARM_UP_FAILS="1")
    with pytest.raises(RuntimeError, match=r"kernel edited.*--harmony-engine"), hosts.serve("B", env=env):
        pass
