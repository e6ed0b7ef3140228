"""Writes a deployment in the forms that start a container. Each form has its own quoting."""

import os
import re
import shlex
from collections.abc import Callable
from typing import Any

import yaml

from ..base.files import BadInput
from ..launch.command_line import CommandLine
from .deployment import HOME, KEYS, NO_USAGE_STATS, Deployment

_ULIMITS = {"memlock": -1, "stack": 67108864}
_HEALTH = {"interval": "30s", "timeout": "10s", "retries": 3, "start_period": "1800s"}  # 120b loads for about 8 minutes
_LOG_LIMITS = {"max-size": "10m", "max-file": "3"}
_STOP_SECONDS = 120  # from SIGTERM to the kill, well over what the server gives its open turns
_RESTARTS = 5  # limited, because each restart loads the weights again, and may never succeed
_RESTART_POLICY = f"on-failure:{_RESTARTS}"
_KEYS_OR_FAIL = f"${{{KEYS}:?this server is shared, so it does not start without its keys}}"


def _docker_run(deployment: Deployment, *lifetime: str) -> list[list[str]]:
    """The `docker run` command, as one list of words for each line of output."""
    folder, devices = deployment.working_folder, ["--device", "/dev/infiniband"] if deployment.is_cluster else []
    return [
        # Without --init the server is process 1, which ignores SIGTERM until the model has loaded.
        ["docker", "run", *lifetime, "--name", deployment.name, "--init", "--stop-timeout", str(_STOP_SECONDS)],
        ["--gpus=all", "--ipc=host", "--network", "host", *devices, *(["--workdir", folder] if folder else [])],
        [word for name, limit in _ULIMITS.items() for word in ("--ulimit", f"{name}={limit}")],
        ["--log-driver", "json-file", *(f"--log-opt={name}={limit}" for name, limit in _LOG_LIMITS.items())],
        *(["-e", variable] for variable in deployment.variables),
        *(["-v", volume] for volume in deployment.volumes),
        ["--health-cmd", shlex.join(deployment.health_command)],
        [word for key, value in _HEALTH.items() for word in (f"--health-{key.replace('_', '-')}", str(value))],
        [deployment.image],
        deployment.command,
    ]


def docker(deployment: Deployment) -> str:
    def quoted(word: str) -> str:
        return '"$HOME"' + shlex.quote(word[1:]) if word.startswith(HOME) else shlex.quote(word)

    name = deployment.name
    lines = ["# shellcheck disable=SC2016  # single quotes keep text as it is"]
    lines += [f'export {variable}="${{{variable}:-{value}}}"' for variable, value in deployment.defaults.items()]
    if deployment.needs_key_variable:
        lines.append(f': "{_KEYS_OR_FAIL}"')
    if deployment.captures:
        lines.append(f"mkdir -p {quoted(deployment.captures)} || exit  # Docker would make it root's")
    lines += [
        f"# After a failure, Docker starts it again in the background, up to {_RESTARTS} times.",
        f"# `docker logs -f {name}` shows that, and `docker stop {name}` ends it.",
        f"docker rm {name} >/dev/null 2>&1  # the last one, unless it still runs",
    ]
    start = " \\\n  ".join(
        " ".join(map(quoted, words)) for words in _docker_run(deployment, "--restart", _RESTART_POLICY)
    )
    return "#!/bin/sh\n" + deployment.comment + "\n".join([*lines, f"exec {start}\n"])


def compose(deployment: Deployment) -> str:
    def escaped(words: list[str]) -> list[str]:
        return [word.replace("$", "$$").replace(HOME, "${HOME}") for word in words]

    assigned = {name: f"{name}=${{{name}:-{value}}}" for name, value in deployment.defaults.items()}
    if deployment.needs_key_variable:
        assigned[KEYS] = f"{KEYS}={_KEYS_OR_FAIL}"
    service: dict[str, Any] = {
        "image": escaped([deployment.image])[0],
        "command": escaped(deployment.command),
        "network_mode": "host",
        "ipc": "host",
        "init": True,
        "ulimits": _ULIMITS,
        "deploy": {
            "resources": {"reservations": {"devices": [{"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}]}}
        },
        "environment": [assigned.get(variable, variable) for variable in deployment.variables],
        "volumes": escaped(deployment.volumes),
        "healthcheck": {"test": ["CMD", *escaped(deployment.health_command)], **_HEALTH},
        "restart": _RESTART_POLICY,
        "stop_grace_period": f"{_STOP_SECONDS}s",
        "logging": {"driver": "json-file", "options": _LOG_LIMITS},
    }
    if deployment.working_folder:
        service["working_dir"] = escaped([deployment.working_folder])[0]
    if deployment.is_cluster:
        service["devices"] = ["/dev/infiniband"]
    return deployment.comment + yaml.safe_dump({"services": {deployment.name: service}}, sort_keys=False)


def systemd(deployment: Deployment) -> str:
    def quoted(word: str) -> str:
        # In a system unit %h is root's home, whoever exported it.
        word = word.replace(HOME, os.path.expanduser("~")).replace("%", "%%").replace("$", "$$")
        return word if re.fullmatch(r"[\w=:/.,@%$+-]+", word) else '"' + re.sub(r'["\\]', r"\\\g<0>", word) + '"'

    start = " \\\n  ".join(" ".join(map(quoted, words)) for words in _docker_run(deployment, "--rm"))
    defaults = "".join(f"Environment={name}={value}\n" for name, value in deployment.defaults.items())
    key_check = f"ExecStartPre=/bin/sh -c {quoted(f': {_KEYS_OR_FAIL}')}\n" if deployment.needs_key_variable else ""
    return f"""{deployment.comment}[Unit]
Description=TensorRT-LLM with trtllm-harmony-fix ({deployment.name})
Wants=network-online.target docker.service
After=network-online.target docker.service
# After that many starts in a day, yours included, it needs `systemctl reset-failed`.
StartLimitIntervalSec=1d
StartLimitBurst={1 + _RESTARTS}

[Service]
{defaults}# For HF_TOKEN and TRTLLM_HARMONY_API_KEY, and for other values of the variables that docker passes on.
EnvironmentFile=-/etc/trtllm-harmony.env
{key_check}ExecStartPre=-/usr/bin/env docker rm -f {deployment.name}
ExecStart=/usr/bin/env {start}
ExecStop=/usr/bin/env docker stop {deployment.name}
Restart=on-failure
RestartSec=30
TimeoutStopSec={_STOP_SECONDS + 10}

[Install]
WantedBy=multi-user.target
"""


def sparkrun(deployment: Deployment) -> str:
    """A recipe for sparkrun. sparkrun supplies the docker flags, mpirun and the health check, and stops the server."""
    recipe = deployment.recipe
    if not recipe.is_bundled:
        raise BadInput(
            "sparkrun can start only a recipe that is inside the image. Export a bundled one, and edit that."
        )
    if paths := [*deployment.paths, *filter(None, [deployment.captures, deployment.key_file])]:
        raise BadInput(f"A recipe for sparkrun cannot mount {paths[0]}. Export it in another form.")
    if re.search("[{}]", arguments := shlex.join([*deployment.key_flags, *deployment.arguments])):
        raise BadInput("sparkrun would take the braces in these flags for its own. Export it in another form.")
    if model := (CommandLine.read(deployment.arguments) or CommandLine()).model:
        raise BadInput(f"sparkrun fetches the model itself. Export without {model}, and change `model:` in the result.")
    command = f"trtllm-harmony-serve {{model}} --harmony-recipe {recipe.name} --host {{host}} --port {{port}}"
    exported = {
        "recipe_version": "2",
        "description": recipe.summary,
        "model": recipe.model,
        "runtime": "trtllm",  # sparkrun would otherwise guess the runtime from the command's first word
        "container": deployment.image,
        "min_nodes": recipe.nodes,
        "max_nodes": recipe.nodes,
        "defaults": {"host": deployment.host, "port": deployment.port, "tensor_parallel": recipe.nodes},
        # sparkrun fetches the model but not a draft head, and then turns downloads off.
        "env": {"TRTLLM_HARMONY": "1", **NO_USAGE_STATS, **({"HF_HUB_OFFLINE": "0"} if recipe.draft else {})},
        "command": f"{command} --tp_size {{tensor_parallel}} {arguments}".rstrip(),
    }
    note = "# sparkrun takes HF_TOKEN and TRTLLM_HARMONY_API_KEY from its cluster's env_file, not from your shell.\n"
    return deployment.comment + note + yaml.safe_dump(exported, sort_keys=False, width=200)


EXPORTS: dict[str, Callable[[Deployment], str]] = {form.__name__: form for form in (docker, compose, systemd, sparkrun)}
