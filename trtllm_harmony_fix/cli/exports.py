"""Writes a recipe in the forms that start a container. Each form has its own quoting."""

import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import yaml

from ..base.files import BadInput
from ..launch.recipes import Recipe

_HOME = "\0"  # stands for the home folder, which each form spells in its own way
_ULIMITS = {"memlock": -1, "stack": 67108864}
_HEALTH = {"interval": "30s", "timeout": "10s", "retries": 3, "start_period": "1800s"}  # 120b loads for about 8 minutes
_STOP_SECONDS = 120
# What follows for several machines is from NVIDIA's playbook for two Sparks.
_CABLE_PORTS = "enp1s0f0np0,enp1s0f1np1"
_INTERFACES = dict.fromkeys(("NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES", "OMPI_MCA_btl_tcp_if_include"), _CABLE_PORTS)
_CUDA = {"CPATH": "/usr/local/cuda/include", "TRITON_PTXAS_PATH": "/usr/local/cuda/bin/ptxas"}
_MPI = {
    "OMPI_MCA_rmaps_ppr_n_pernode": "1",  # or both ranks start on the first machine
    # Port 22 is the host's. The container's server has a new host key at every start.
    "OMPI_MCA_plm_rsh_args": "-p 2233 -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o BatchMode=yes",
}
_WITH_ROOTS_OWN_KEYS = ["sh", "-c", 'cp -R /tmp/.ssh ~/ && exec "$@"', "sh"]  # ssh refuses another user's config


@dataclass
class Deployment:
    recipe: Recipe
    given_image: str | None
    host: str
    port: int
    hf_cache: str | None

    @property
    def name(self) -> str:
        return "trtllm-" + re.sub(r"[^a-z0-9_-]", "-", self.recipe.name.lower())

    @property
    def image(self) -> str:
        return self.given_image or f"trtllm-harmony-fix:{self.recipe.image.rpartition(':')[2]}"

    @property
    def is_cluster(self) -> bool:
        return self.recipe.nodes > 1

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
        return _INTERFACES if self.is_cluster else {}

    @property
    def variables(self) -> list[str]:
        """As docker's -e takes them: a bare name is passed on from outside."""
        fixed = _CUDA | _MPI if self.is_cluster else {}
        return ["HF_TOKEN", *self.defaults, *(f"{name}={value}" for name, value in fixed.items())]

    @property
    def volumes(self) -> list[str]:
        cache = os.path.abspath(os.path.expanduser(self.hf_cache)) if self.hf_cache else f"{_HOME}/.cache/huggingface"
        mounts = [(cache, "/root/.cache/huggingface")]
        if not self.recipe.is_bundled:
            folder, options = self.recipe.file.path.resolve().parent, self.recipe.file.values.get("options", "")
            if os.path.isabs(options) or not (folder / options).resolve().is_relative_to(folder):
                place = self.recipe.file.place("options")
                raise BadInput(f"{place}: only the recipe's folder is mounted. Give a relative path inside it.")
            mounts.append((str(folder), "/recipe:ro"))
        if self.is_cluster:
            mounts += [(f"{_HOME}/.ssh", "/tmp/.ssh:ro"), (f"{_HOME}/openmpi-hostfile", "/etc/openmpi-hostfile:ro")]
        if unmountable := [source for source, _ in mounts if ":" in source]:
            raise BadInput(f"Docker cannot mount {unmountable[0]}, because its path has a colon.")
        return [f"{source}:{target}" for source, target in mounts]

    @property
    def command(self) -> list[str]:
        recipe = self.recipe.name if self.recipe.is_bundled else f"/recipe/{self.recipe.file.path.resolve().name}"
        serve = ["trtllm-harmony-serve", "--harmony-recipe", recipe, "--host", self.host, "--port", str(self.port)]
        if not self.is_cluster:
            return serve
        mpirun = ["mpirun", "--allow-run-as-root", "-np", str(self.recipe.nodes), "--hostfile", "/etc/openmpi-hostfile"]
        passed = [word for name in ("TRTLLM_HARMONY", "HF_TOKEN", *_INTERFACES, *_CUDA) for word in ("-x", name)]
        return [*_WITH_ROOTS_OWN_KEYS, *mpirun, *passed, "trtllm-llmapi-launch", *serve]

    @property
    def health_command(self) -> list[str]:
        host = "localhost" if self.host in ("0.0.0.0", "::") else f"[{self.host}]" if ":" in self.host else self.host
        return ["curl", "--fail", "--silent", f"http://{host}:{self.port}/health"]

    def docker_run(self) -> list[list[str]]:
        """The command, in the groups of words that share a line."""
        return [
            ["docker", "run", "--rm", "--name", self.name, "--stop-timeout", str(_STOP_SECONDS)],
            ["--gpus=all", "--ipc=host", "--network", "host", *(["--device", "/dev/infiniband"] * self.is_cluster)],
            [word for name, limit in _ULIMITS.items() for word in ("--ulimit", f"{name}={limit}")],
            *(["-e", variable] for variable in self.variables),
            *(["-v", volume] for volume in self.volumes),
            ["--health-cmd", shlex.join(self.health_command)],
            [word for key, value in _HEALTH.items() for word in (f"--health-{key.replace('_', '-')}", str(value))],
            [self.image],
            self.command,
        ]


def docker(deployment: Deployment) -> str:
    def quoted(word: str) -> str:
        return '"$HOME"' + shlex.quote(word[1:]) if word.startswith(_HOME) else shlex.quote(word)

    lines = " \\\n  ".join(" ".join(map(quoted, words)) for words in deployment.docker_run())
    defaults = "".join(f'export {name}="${{{name}:-{value}}}"\n' for name, value in deployment.defaults.items())
    return f"#!/bin/sh\n{deployment.comment}{defaults}{lines}\n"


def compose(deployment: Deployment) -> str:
    def escaped(words: list[str]) -> list[str]:
        return [word.replace("$", "$$").replace(_HOME, "${HOME}") for word in words]

    with_default = {name: f"{name}=${{{name}:-{value}}}" for name, value in deployment.defaults.items()}
    service: dict[str, Any] = {
        "image": escaped([deployment.image])[0],
        "command": escaped(deployment.command),
        "network_mode": "host",
        "ipc": "host",
        "ulimits": _ULIMITS,
        "deploy": {
            "resources": {"reservations": {"devices": [{"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}]}}
        },
        "environment": [with_default.get(variable, variable) for variable in deployment.variables],
        "volumes": escaped(deployment.volumes),
        "healthcheck": {"test": ["CMD", *escaped(deployment.health_command)], **_HEALTH},
        "restart": "on-failure",
        "stop_grace_period": f"{_STOP_SECONDS}s",
        "logging": {"driver": "json-file", "options": {"max-size": "10m", "max-file": "3"}},
    }
    if deployment.is_cluster:
        service["devices"] = ["/dev/infiniband"]
    return deployment.comment + yaml.safe_dump({"services": {deployment.name: service}}, sort_keys=False)


def systemd(deployment: Deployment) -> str:
    def quoted(word: str) -> str:
        # In a system unit %h is root's home, whoever exported it.
        word = word.replace(_HOME, os.path.expanduser("~")).replace("%", "%%").replace("$", "$$")
        return word if re.fullmatch(r"[\w=:/.,@%$+-]+", word) else '"' + re.sub(r'["\\]', r"\\\g<0>", word) + '"'

    start = " \\\n  ".join(" ".join(map(quoted, words)) for words in deployment.docker_run())
    defaults = "".join(f"Environment={name}={value}\n" for name, value in deployment.defaults.items())
    return f"""{deployment.comment}[Unit]
Description=TensorRT-LLM with trtllm-harmony-fix ({deployment.name})
Wants=network-online.target docker.service
After=network-online.target docker.service

[Service]
{defaults}# For HF_TOKEN, and for other values of the variables that docker passes on.
EnvironmentFile=-/etc/trtllm-harmony.env
ExecStartPre=-/usr/bin/env docker rm -f {deployment.name}
ExecStart=/usr/bin/env {start}
ExecStop=/usr/bin/env docker stop {deployment.name}
Restart=on-failure
RestartSec=30
TimeoutStopSec={_STOP_SECONDS + 10}

[Install]
WantedBy=multi-user.target
"""


def sparkrun(deployment: Deployment) -> str:
    """sparkrun supplies the docker flags, mpirun and the health check itself."""
    recipe = deployment.recipe
    if not recipe.is_bundled:
        raise BadInput(
            "sparkrun can start only a recipe that is inside the image. Export a bundled one, and edit that."
        )
    command = f"trtllm-harmony-serve {{model}} --harmony-recipe {recipe.name} --host {{host}} --port {{port}}"
    exported = {
        "recipe_version": "2",
        "description": recipe.summary,
        "model": recipe.model,
        "runtime": "trtllm",  # it would guess this from the command's first word
        "container": deployment.image,
        "min_nodes": recipe.nodes,
        "max_nodes": recipe.nodes,
        "defaults": {"host": deployment.host, "port": deployment.port, "tensor_parallel": recipe.nodes},
        # sparkrun fetches the model but not a draft head, and then turns downloads off.
        "env": {"TRTLLM_HARMONY": "1", **({"HF_HUB_OFFLINE": "0"} if recipe.draft else {})},
        "command": command + " --tp_size {tensor_parallel}",
    }
    return deployment.comment + yaml.safe_dump(exported, sort_keys=False, width=200)


EXPORTS: dict[str, Callable[[Deployment], str]] = {form.__name__: form for form in (docker, compose, systemd, sparkrun)}
