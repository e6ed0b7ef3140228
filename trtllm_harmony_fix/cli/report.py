"""`trtllm-harmony report`"""

import datetime
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from ..app.examination import examine
from ..app.rank import ORDERS_VARIABLE
from ..base.checkpoint import local_folder
from ..base.files import BadInput, write_file
from ..check.client import Client, Unreachable, server_url
from ..kernel.check.on_gpu import installed_kernel_check
from ..launch.access import readable_keys
from ..launch.invocation import Invocation
from ..launch.machine import machine_facts
from ..launch.recipes import draft_of
from ..launch.redaction import Redactor
from ..serving.capture import Capture
from .running import RunningServer, running_server
from .serve_arguments import PASS_THROUGH, invocation_of
from .turn_files import REPORT_FORMAT, read_captures

VERSION = 1
_VARIABLES = ("TRTLLM", "TRT_LLM", "TLLM", "TIKTOKEN", "HF_", "CUDA_", "NVIDIA_", "NCCL_", "UCX_", "DISABLE_HARMONY")
_NEWEST_OF_A_FOLDER = 5


@click.command(context_settings=PASS_THROUGH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGUMENTS OF trtllm-harmony-serve]")
@click.option(
    "--capture", "captures", multiple=True, type=click.Path(path_type=Path), help="A capture, or a folder's newest 5."
)
@click.option("--url", help="The server to ask for its status. Default: the one running on this machine.")
@click.option("--out", type=click.Path(path_type=Path), help="Default: a new file in this folder.")
@click.option("--json", "as_json", is_flag=True, help="Print the report; write a file only if --out is given.")
def report(
    arguments: tuple[str, ...], captures: tuple[Path, ...], url: str | None, out: Path | None, as_json: bool
) -> None:
    """Write one file to attach to an upstream bug.

    With no arguments it describes the server that runs on this machine. Access tokens and keys are removed.
    It includes the result of kernel-check, which briefly uses the GPU.
    """
    url = url and server_url(url)
    running = None if arguments else running_server(url)
    started = running or RunningServer(list(arguments), dict(os.environ))
    redactor, invocation = Redactor(started.environment), invocation_of(started.arguments, started.environment)
    keys = readable_keys(invocation.settings)
    redactor.value(",".join(keys), "key")  # teaches the redactor the keys, so that it removes them everywhere
    facts = machine_facts() | redactor.value(_start(invocation, started, redactor))
    facts |= examine(invocation, is_running=bool(running)).to_json()
    if running:
        facts["findings"] = [finding for finding in facts["findings"] if finding["check"] not in ("port", "memory")]
    facts["kernel_check"] = installed_kernel_check()
    facts["status"] = _status(url or (running and running.url), keys if running else ())
    if isinstance(facts["status"], dict):
        facts["status"].pop("keys", None)  # the keys' names are people's names
    if running and isinstance(facts["status"], dict):
        facts["plan"] = facts["status"].get("plan")
    content = {"format": REPORT_FORMAT, "version": VERSION, **redactor.ours(facts)}
    content["captures"] = [capture.to_json() for path in captures for capture in _chosen(path, redactor)]
    text = json.dumps(content, indent=1) + "\n"
    if out or not as_json:
        out = out or Path(f"trtllm-harmony-report-{datetime.datetime.now():%Y%m%d-%H%M%S}.json")
        write_file(out, text)
        click.echo(f"Wrote {out}. Read it before you post it: a capture holds what the model wrote.", err=as_json)
    if as_json:
        click.echo(text, nl=False)


def _start(invocation: Invocation, started: RunningServer, redactor: Redactor) -> dict[str, Any]:
    names = [name for name in (invocation.model, draft_of(invocation.options)) if name]
    return {
        "command": redactor.command(started.arguments),
        "options": invocation.options,
        # A cached model's path ends in its revision.
        "model_folders": {name: str(local_folder(name)) for name in names},
        "environment": _relevant(started.environment),
    }


def _relevant(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(environment.items())
        if name.startswith(_VARIABLES) and name != ORDERS_VARIABLE
    }


def _status(url: str | None, its_keys: Sequence[str]) -> Any:
    if not url:
        return "No server is running here, and no --url was given."
    try:
        client = Client(url, timeout=5)
        if (exchange := client.get("/harmony/status")).status == 401 and its_keys:
            exchange = Client(url, its_keys[0], timeout=5).get("/harmony/status")
        if exchange.status == 401:
            raise Unreachable(client.key_advice())
        return (
            json.loads(exchange.text)
            if exchange.status == 200
            else f"{url} gave HTTP {exchange.status} for its status."
        )
    except (Unreachable, ValueError) as error:
        click.echo(f"The server's status is left out: {error}", err=True)
        return str(error)


def _chosen(path: Path, redactor: Redactor) -> list[Capture]:
    files = sorted(path.glob("*.json"), key=os.path.getmtime)[-_NEWEST_OF_A_FOLDER:] if path.is_dir() else [path]
    if not files:
        raise BadInput.at(path, None, "the folder holds no capture")
    chosen = []
    for file, capture in [(one, capture) for one in files for capture in read_captures(one)]:
        spell = capture.vocabulary().spell
        text = "".join(spell(token) for steps in capture.attempts for step in steps for token in step.tokens)
        text += json.dumps({**capture.to_json(), "attempts": None, "bytes": None})
        if redactor.without_known_secrets(text) == text:
            chosen.append(capture)
        else:  # its token ids would give the secret away, however the text was masked
            click.echo(f"{file} is left out, because it holds what looks like an access token or a key.", err=True)
    return chosen
