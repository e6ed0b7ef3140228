"""The container that serves a recipe: its image, variables, mounts and command."""

import os
import re
from dataclasses import dataclass

from ..launch.recipes import Recipe
from .mounts import Mount, mount_at_same_path, recipe_mount

HOME = "\0"  # stands for the home folder, which each form of export spells in its own way
NO_USAGE_STATS = {"TRTLLM_NO_USAGE_STATS": "1"}  # later releases report to NVIDIA unless they are told not to
KEYS = "TRTLLM_HARMONY_API_KEY"
_KEY_FOLDER = "/run/trtllm-harmony-keys"
_IMAGE = "trtllm-harmony-fix"
_THIS_BUILD = "TRTLLM_HARMONY_IMAGE"  # the Dockerfile sets this variable to the name of that one build
_PASSED_ON = ("HF_TOKEN", KEYS, "TRTLLM_HARMONY_ALLOW_ORIGIN")

# The settings below, for several machines, are from NVIDIA's playbook for two Sparks.
_CABLE_PORTS = "enp1s0f0np0,enp1s0f1np1"
_INTERFACES = dict.fromkeys(("NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES", "OMPI_MCA_btl_tcp_if_include"), _CABLE_PORTS)
_CUDA = {"CPATH": "/usr/local/cuda/include", "TRITON_PTXAS_PATH": "/usr/local/cuda/bin/ptxas"}
_ONE_RANK_EACH = {"OMPI_MCA_rmaps_ppr_n_pernode": "1"}  # without this, both ranks start on the first machine
_SSH_KEY, _HOSTFILE = "/etc/openmpi-ssh-key", "/etc/openmpi-hostfile"
# Port 22 belongs to the host. The container's SSH server has a new host key at every start, so the key is not checked.
_SSH = (
    f"-p 2233 -i {_SSH_KEY} -o IdentitiesOnly=yes -o BatchMode=yes "
    "-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
)
# mpirun forwards these variables, so none of them may hold a secret.
_SENT_TO_OTHER_MACHINES = ("TRTLLM_HARMONY", *NO_USAGE_STATS, *_INTERFACES, *_CUDA)
# On a signal, mpirun kills every rank within seconds. So this script sends the signal only to the server, and the ranks
# end after it. The ranks of a dead engine never end by themselves, so mpirun is stopped a few seconds after the server.
_AROUND_MPIRUN = (
    "rm -f ~/server.pid ~/server.status; trap 'kill $(cat ~/server.pid) || kill $!' TERM INT; \"$@\" & "
    "while kill -0 $! 2>/dev/null && [ ! -s ~/server.status ]; do sleep 0.5; done; "
    "for signal in 0 0 0 TERM 0 0 0 KILL; do kill -$signal $! 2>/dev/null && sleep 1; done; "
    "wait $!; status=$?; exit $(cat ~/server.status 2>/dev/null || echo $status)"
)
_AROUND_THE_SERVER = '"$@" & echo $! > ~/server.pid; wait $!; status=$?; echo $status > ~/server.status; exit $status'


@dataclass
class Deployment:
    recipe: Recipe
    host: str
    port: int
    arguments: list[str]  # the user's extra arguments for trtllm-harmony-serve
    paths: list[str]  # the files and folders that the start reads
    captures: str | None
    given_image: str | None
    hf_cache: str | None
    ssh_key: str | None
    key_file: str | None
    is_shared: bool  # the server must not start without keys

    @property
    def name(self) -> str:
        return "trtllm-" + re.sub(r"[^a-z0-9_-]", "-", self.recipe.name.lower())

    @property
    def image(self) -> str:
        """The image to run.

        Where possible it names one build, so that a later build does not change what an export starts.
        """
        if self.given_image:
            return self.given_image
        this_build = os.environ.get(_THIS_BUILD, "")
        if not self.recipe.names_image:
            return this_build or f"{_IMAGE}:latest"
        wanted = f"{_IMAGE}:{self.recipe.image.rpartition(':')[2]}"
        return this_build if this_build.startswith(f"{wanted}-") else wanted

    @property
    def is_cluster(self) -> bool:
        return self.recipe.nodes > 1

    @property
    def needs_key_variable(self) -> bool:
        """Whether the export should check that the variable for the API keys is set.

        The server would refuse to start too, but a script can say so before there is a container that keeps restarting.
        """
        return self.is_shared and not self.key_file

    @property
    def key_flags(self) -> list[str]:
        if self.key_file:
            return ["--harmony-api-key-file", f"{_KEY_FOLDER}/{os.path.basename(self.key_file)}"]
        return ["--harmony-require-keys"] if self.is_shared else []

    @property
    def comment(self) -> str:
        lines = [
            f"{self.recipe.name}, from trtllm-harmony-fix.{'' if self.recipe.ran_on_gpu else ' Not run on a GPU.'}"
        ]
        if not self.given_image:
            lines.append("scripts/build-image builds the image.")
        if self.is_cluster:
            lines.append("This runs on the first machine. docs/spark.md says what it and the others need.")
        return "".join(f"# {line}\n" for line in lines)

    @property
    def defaults(self) -> dict[str, str]:
        """Variables that the user's own environment overrides."""
        return NO_USAGE_STATS | (_INTERFACES if self.is_cluster else {})

    @property
    def variables(self) -> list[str]:
        """The container's variables, in the form of docker's -e. A name with no value is passed on from the host."""
        fixed = _CUDA | _ONE_RANK_EACH if self.is_cluster else {}
        return [*_PASSED_ON, *self.defaults, *(f"{name}={value}" for name, value in fixed.items())]

    @property
    def working_folder(self) -> str | None:
        """The container's working folder: the current folder if any path is relative, and otherwise None."""
        return None if all(map(os.path.isabs, self.paths)) else os.getcwd()

    @property
    def volumes(self) -> list[str]:
        mounts = [Mount(self.hf_cache or f"{HOME}/.cache/huggingface", "/root/.cache/huggingface", is_writable=True)]
        if not self.recipe.is_bundled:
            mounts.append(recipe_mount(self.recipe))
        if self.is_cluster:
            mounts.append(Mount(self.ssh_key or f"{HOME}/.ssh/id_ed25519_shared", _SSH_KEY))
            mounts.append(Mount(f"{HOME}/openmpi-hostfile", _HOSTFILE))
        if self.key_file:  # an editor saves by replacing the file, which a mount of the file itself would not show
            mounts.append(Mount(os.path.dirname(self.key_file), _KEY_FOLDER))
        mounts += map(mount_at_same_path, self.paths)
        if self.captures:
            mounts.append(Mount(self.captures, self.captures, is_writable=True))
        return [str(mount) for mount in {mount.target: mount for mount in mounts}.values()]

    @property
    def command(self) -> list[str]:
        recipe = self.recipe.name if self.recipe.is_bundled else f"/recipe/{self.recipe.file.path.resolve().name}"
        serve = ["trtllm-harmony-serve", "--harmony-recipe", recipe, "--host", self.host, "--port", str(self.port)]
        serve += [*self.key_flags, *self.arguments]
        if not self.is_cluster:
            return serve
        mpirun = ["mpirun", "--allow-run-as-root", "-np", str(self.recipe.nodes), "--hostfile", _HOSTFILE]
        mpirun += ["--mca", "plm_rsh_args", _SSH, *(word for name in _SENT_TO_OTHER_MACHINES for word in ("-x", name))]
        return [*_shell(_AROUND_MPIRUN), *mpirun, "trtllm-llmapi-launch", *_shell(_AROUND_THE_SERVER), *serve]

    @property
    def health_command(self) -> list[str]:
        host = "localhost" if self.host in ("0.0.0.0", "::") else f"[{self.host}]" if ":" in self.host else self.host
        return ["curl", "--fail", "--silent", f"http://{host}:{self.port}/health"]


def _shell(script: str) -> list[str]:
    """The words that run a shell script. Any words added after them become the script's arguments."""
    return ["sh", "-c", script, "sh"]
