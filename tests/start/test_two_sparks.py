"""The two-Spark start, with real mpirun and real SSH. A second loopback address is the second machine."""

import contextlib
import getpass
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support import hosts
from support.commands import harmony
from support.hub import LOADED, running
from support.needs import needs
from support.processes import is_alive

pytestmark = [pytest.mark.slow, needs(programs=["mpirun"])]
SSHD, RECIPE = "/usr/sbin/sshd", "gpt-oss-120b-two-sparks"
ON_LOOPBACK = {"OMPI_MCA_oob_tcp_if_include": "lo", "OMPI_MCA_btl_tcp_if_include": "lo"}

# Stands for Docker: the command gets the image's variables and those of -e alone, and each mount's source.
DOCKER = """
import json, os, sys
words, env = sys.argv[1:], json.loads(os.environ["IMAGE"])
if words[0] != "run":
    sys.exit()
image = next(index for index, word in enumerate(words) if word.startswith("trtllm-harmony-fix:"))
command = words[image + 1 :]
for flag, value in zip(words[:image], words[1:]):
    name, has_value, given = value.partition("=")
    if flag == "-e" and (has_value or name in os.environ):
        env[name] = given if has_value else os.environ[name]
    if flag == "-v":
        source, target = value.split(":")[:2]
        command = [word.replace(target, source) for word in command]
os.execvpe(command[0], command, env)
"""
RANK = """
import json, os, pathlib, sys
pathlib.Path(__file__).with_name(f"rank-{os.environ['OMPI_COMM_WORLD_RANK']}").write_text(json.dumps([sys.argv[1:], dict(os.environ)]))
"""  # noqa: E501
# As upstream's launcher: the first rank runs the command in the background, and every rank ends after it.
LAUNCH = """
cd "$(dirname "$0")"
if [ "$OMPI_COMM_WORLD_RANK" = 0 ]; then
    "$@" &
    wait $!; status=$?
    until [ -e rank-1-lasted ]; do sleep 0.1; done
    exit $status
fi
until [ -e stopped ]; do sleep 0.1; done
touch rank-1-lasted
"""
# As upstream's launcher after the engine's death: the command ends, and no rank ever does.
NEVER_ENDING = """
cd "$(dirname "$0")"
echo $$ > "pid-$OMPI_COMM_WORLD_RANK"
until [ -s pid-1 ]; do sleep 0.1; done
[ "$OMPI_COMM_WORLD_RANK" = 0 ] && "$@"
exec sleep 600
"""
SLOW_TO_STOP = """
import pathlib, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
pathlib.Path("serving").touch()
signal.sigwait([signal.SIGTERM])
time.sleep(5)  # longer than mpirun would wait
pathlib.Path("stopped").touch()
sys.exit(3)
"""


def program(path, text, interpreter=sys.executable):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{interpreter}\n{text}")
    path.chmod(0o755)


@contextlib.contextmanager
def second_spark(folder, path):
    """As the playbook's container: SSH on port 2233, a host key that nobody knows, and a key with its own name."""
    address, keys = f"127.77.{os.getpid() >> 8 & 255}.{os.getpid() & 255}", folder / "home" / ".ssh"
    keys.mkdir(parents=True)
    for key in (keys / "id_ed25519_shared", folder / "host-key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (folder / "home" / "openmpi-hostfile").write_text(f"localhost\n{address}\n")
    settings = {
        "ListenAddress": f"{address}:2233",
        "HostKey": folder / "host-key",
        "AuthorizedKeysFile": keys / "id_ed25519_shared.pub",
        "AllowUsers": getpass.getuser(),
        "PasswordAuthentication": "no",
        "KbdInteractiveAuthentication": "no",
        "StrictModes": "no",
        "PidFile": "none",
        "SetEnv": f"PATH={path}",
    }
    (folder / "sshd_config").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    with subprocess.Popen([SSHD, "-D", "-e", "-f", folder / "sshd_config"], stderr=subprocess.PIPE, text=True) as sshd:
        try:
            assert "listening" in (line := sshd.stderr.readline()), line
            yield address
        finally:
            sshd.terminate()


def on_the_first_spark(folder, *flags):
    """The exported command, its environment, and the PATH of both containers."""
    path = f"{folder / 'bin'}:{os.environ['PATH']}"
    (folder / "root").mkdir()
    program(folder / "bin" / "docker", DOCKER)
    program(
        folder / "bin" / "ssh", f'exec {shutil.which("ssh")} -F /dev/null "$@"', "/bin/sh"
    )  # not this user's config
    image = {"PATH": path, "HOME": str(folder / "root"), "TRTLLM_HARMONY": "1", "OMPI_MCA_oob_tcp_if_include": "lo"}
    shell = {"PATH": path, "HOME": str(folder / "home"), "IMAGE": json.dumps(image)}
    return ["sh", "-c", harmony("recipe", "export", RECIPE, "--as", "docker", *flags).stdout], shell, path


@needs(programs=[SSHD, "ssh"])
def test_sigterm_reaches_the_server_alone_and_its_status_comes_back(tmp_path):
    command, shell, path = on_the_first_spark(tmp_path)
    program(tmp_path / "bin" / "trtllm-llmapi-launch", LAUNCH, "/bin/bash")
    program(tmp_path / "bin" / "trtllm-harmony-serve", SLOW_TO_STOP)
    with second_spark(tmp_path, path), subprocess.Popen(command, env=shell) as container:
        hosts.eventually((tmp_path / "bin" / "serving").exists)
        container.terminate()
        assert container.wait(60) == 3
    assert (tmp_path / "bin" / "rank-1-lasted").exists()


@needs(programs=[SSHD, "ssh"])
def test_the_command_ends_with_the_server_although_the_ranks_live_on(tmp_path):
    command, shell, path = on_the_first_spark(tmp_path)
    program(tmp_path / "bin" / "trtllm-llmapi-launch", NEVER_ENDING, "/bin/bash")
    program(tmp_path / "bin" / "trtllm-harmony-serve", "raise SystemExit(7)")
    with second_spark(tmp_path, path):
        assert subprocess.run(command, env=shell, timeout=60).returncode == 7
        pids = [int((tmp_path / "bin" / f"pid-{rank}").read_text()) for rank in (0, 1)]
        hosts.eventually(lambda: not any(map(is_alive, pids)))


@pytest.mark.parametrize("host", [hosts.REAL])
@pytest.mark.parametrize("ending", ["the-engine-dies", "sigterm"])
def test_under_the_real_launcher_the_command_ends_with_the_server(host, ending, tmp_path):
    """The export's two shells, round mpirun and round the server, with both ranks on this machine."""
    (service,) = yaml.safe_load(harmony("recipe", "export", RECIPE, "--as", "compose").stdout)["services"].values()
    words = [word.replace("$$", "$") for word in service["command"]]
    around_mpirun, around_server = words[: words.index("mpirun")], words[words.index("trtllm-llmapi-launch") + 1 :][:4]
    launcher = Path(os.environ["TRTLLM_SRC"], "tensorrt_llm", "llmapi", "trtllm-llmapi-launch")
    command = [*around_mpirun, "mpirun", "-np", "2", "bash", str(launcher), *around_server, *hosts.OURS]
    env = {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with hosts.serve(host, "--tp_size", "2", command=command, env=env) as server:
        assert server.chat("Hi").content == "Done."
        if ending == "sigterm":
            server.process.terminate()
        else:
            assert "engine_error" in server.chat(server.script(dies=2)).error
        assert server.process.wait(40) == (143 if ending == "sigterm" else 1)
        hosts.eventually(lambda: not server.processes())


@needs(programs=[SSHD, "ssh"])
def test_the_exported_command_starts_one_rank_on_each_machine_and_sends_no_secret(tmp_path):
    command, shell, path = on_the_first_spark(tmp_path)
    program(tmp_path / "bin" / "trtllm-llmapi-launch", RANK)
    secrets = {"HF_TOKEN": "hunter2222", "TRTLLM_HARMONY_API_KEY": "hunter3333"}
    with second_spark(tmp_path, path) as address:
        env = shell | secrets | {"UCX_NET_DEVICES": "mine"}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    (_, first), (words, second) = (json.loads((tmp_path / "bin" / f"rank-{rank}").read_text()) for rank in (0, 1))
    assert "SSH_CONNECTION" not in first and second["SSH_CONNECTION"].endswith(f"{address} 2233")
    assert words[4:7] == ["trtllm-harmony-serve", "--harmony-recipe", RECIPE]
    assert secrets.items() <= first.items() and "hunter" not in json.dumps([words, second])
    assert re.findall(r"/\.ssh\S*", command[-1]) == ["/.ssh/id_ed25519_shared:/etc/openmpi-ssh-key:ro"]
    assert {
        "TRTLLM_HARMONY": "1",
        "TRTLLM_NO_USAGE_STATS": "1",
        "NCCL_SOCKET_IFNAME": "enp1s0f0np0,enp1s0f1np1",
        "OMPI_MCA_btl_tcp_if_include": "enp1s0f0np0,enp1s0f1np1",
        "UCX_NET_DEVICES": "mine",
        "CPATH": "/usr/local/cuda/include",
        "TRITON_PTXAS_PATH": "/usr/local/cuda/bin/ptxas",
    }.items() <= second.items()


@needs(programs=["docker-compose"])
def test_compose_and_systemd_carry_the_same_start(tmp_path):
    (tmp_path / "c.yml").write_text(harmony("recipe", "export", RECIPE, "--as", "compose").stdout)
    # Compose would fill in the variables that the export passes through, and the rig sets some of them.
    bare = {"PATH": os.environ["PATH"]}
    printed = subprocess.check_output(["docker-compose", "-f", tmp_path / "c.yml", "config"], env=bare, text=True)
    (service,) = yaml.safe_load(printed.replace("$$", "$"))["services"].values()
    script, unit = (harmony("recipe", "export", RECIPE, "--as", kind).stdout for kind in ("docker", "systemd"))
    assert script.rstrip().endswith(shlex.join(service["command"]))
    assert service["environment"]["OMPI_MCA_rmaps_ppr_n_pernode"] == "1"
    for name, value in service["environment"].items():
        assert not value or (f"{name}={value}" in unit and value in script)


# The server's side of a start, on upstream's real session, loader and queue. `mpi_rank` stands for the GPU's worker.
SERVER = """
import json, types
from tensorrt_llm._utils import mpi_rank
from tensorrt_llm.executor.utils import create_mpi_comm_session
from tensorrt_llm.llmapi.llm_utils import CachedModelLoader, _ModelWrapper
from trtllm_harmony_fix.base.log import show_log
from trtllm_harmony_fix.app import rank
from trtllm_harmony_fix.app.workers import Workers
from trtllm_harmony_fix.hooks.in_server import download, worker_entry
from trtllm_harmony_fix.hooks.patcher import Patcher

show_log()
session, workers = create_mpi_comm_session(3), Workers()
download.install(Patcher())
loader = CachedModelLoader(types.SimpleNamespace(parallel_config=types.SimpleNamespace(is_multi_gpu=True)), None, session)
loader._download_hf_model_if_needed(_ModelWrapper("openai/gpt-oss-20b"))
workers.give_orders(3, ["sampler-audit"])
ran = session.submit_sync(worker_entry._FirstTask(mpi_rank, rank.current_orders))
workers.wait_for_reports()
print("result", json.dumps([sorted(ran), [report["rank"] for report in workers.reports], workers.silent_ranks]))
"""  # noqa: E501


@pytest.mark.timeout(900)  # five processes import the real TensorRT-LLM
@pytest.mark.parametrize("host", [hosts.REAL])
def test_under_the_real_launcher_a_node_without_the_package_starts_and_is_named(host, tmp_path):
    program(tmp_path / "bare" / "trtllm_harmony_fix.py", "raise ModuleNotFoundError('not installed here')")
    launcher = Path(os.environ["TRTLLM_SRC"], "tensorrt_llm", "llmapi", "trtllm-llmapi-launch")
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe"]
    for rank, first in enumerate(["whole", "whole", "bare"]):
        own = [f"PYTHONPATH={tmp_path / first}", f"HF_HUB_CACHE={tmp_path / str(rank)}"]
        command += [*[":"] * bool(rank), "-n", "1", "env", *own, "bash", launcher, "python3", "-c", SERVER]
    with running() as hub:
        env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "OMPI_MCA_mpi_yield_when_idle": "1"}
        env |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "RIG_GPUS": "1", **ON_LOOPBACK}
        done = subprocess.run(command, env=os.environ | env, cwd=tmp_path, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0 and "result [[0, 1, 2], [0, 1], [2]]" in done.stdout, done.stderr[-4000:]
    assert f"{socket.gethostname()} (rank 2) starts without trtllm-harmony-fix" in done.stderr
    fetched = [{file.name for file in tmp_path.glob(f"{rank}/*/snapshots/*/*")} for rank in range(3)]
    assert fetched[0] == fetched[1] == set(LOADED) and {"original", "metal"} < fetched[2]
