"""However the engine's ranks are started, the kernel is repaired or speculation is off, and that is known early."""

import sys

import pytest

from support import hosts, kernels
from support.harmony import SOUND_CALL, TOOLS
from support.needs import needs
from trtllm_harmony_fix.launch.orchestrators import why_unreachable

RPC, RAY = "orchestrator_type: rpc\n", "orchestrator_type: ray\n"
RPC_HAS_MOVED = """
from trtllm_harmony_fix.trtllm import names
names.PLACES["rpc_main_task"] = ("executor.rpc_proxy:Gone.main_task",)
from trtllm_harmony_fix.cli.serve import main; main()
"""


def speculates(server):
    marker = server.script(first=SOUND_CALL)
    assert server.chat(marker, tools=TOOLS).calls
    (entry,) = hosts.eventually(lambda: server.engine_requests(marker))
    return entry["steps"] < entry["generated"]


def edited_ranks(server):
    return [worker["rank"] for worker in hosts.status(server)["workers"] if worker["edited"]]


@pytest.mark.slow
@pytest.mark.parametrize("host", [hosts.REAL])
@pytest.mark.parametrize("ranks", [1, 2])
def test_rpc_workers_are_repaired_and_answer_a_request_that_they_refuse(host, ranks):
    with hosts.serve(host, "--tp_size", str(ranks), "--max_seq_len", "2000", yaml=RPC) as server:
        refused = server.http.post("/v1/completions", json={"model": "gpt-oss", "prompt": [11] * 3000})
        assert refused.status_code == 400 and "max_seq_len" in refused.text
        assert speculates(server) and edited_ranks(server) == list(range(ranks))


@pytest.mark.slow
@needs(modules=["mpi4py"], programs=["mpirun", "gcc"])
def test_rpc_workers_that_share_no_environment_with_the_server_are_repaired(tmp_path):
    env = kernels.host_with_kernel(tmp_path, kernels.mha(), STANDIN_LAUNCH="siblings")
    with hosts.siblings(tmp_path, env), hosts.serve("B", "--tp_size", "2", env=env, yaml=RPC) as server:
        assert speculates(server) and edited_ranks(server) == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "options"),
    [([], {"yaml": RPC, "command": [sys.executable, "-c", RPC_HAS_MOVED]}), (["--tp_size", "2"], {"yaml": RAY})],
    ids=["unknown-rpc", "ray"],
)
def test_workers_that_could_not_report_start_without_speculation(flags, options):
    with hosts.serve("B", *flags, **options) as server:
        assert not speculates(server) and "set neither the option orchestrator_type" in server.log()


@pytest.mark.slow
def test_a_dry_run_says_so_too(tmp_path):
    options = (hosts.TESTS / "rig" / "eagle3.yml").read_text().replace("MODEL", str(model := hosts.TESTS / "rig/model"))
    (tmp_path / "options.yml").write_text(options + RAY)
    command = [*hosts.OURS, model, "--tp_size", "2", "--config", tmp_path / "options.yml", "--harmony-dry-run"]
    assert "under Ray only" in hosts.run("B", command, kernels.host_with_kernel(tmp_path, kernels.mha())).stdout


@pytest.mark.parametrize(
    ("settings", "variables", "is_reachable"),
    [
        ({"tensor_parallel_size": 2}, {}, True),
        ({"orchestrator_type": "ray"}, {"TRTLLM_HARMONY": "1"}, True),
        ({"orchestrator_type": "ray"}, {}, False),
        ({"pipeline_parallel_size": "2"}, {"TRTLLM_HARMONY": "1", "TLLM_DISABLE_MPI": "1"}, False),
    ],
)
def test_which_workers_can_report(settings, variables, is_reachable):
    assert (why_unreachable(settings, variables, None) is None) == is_reachable
