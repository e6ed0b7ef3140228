"""Runs a start up to the moment when the weights would load, for its plan and for upstream's verdict on its options.

It runs in a child process, because importing TensorRT-LLM prints, starts MPI, and can end the process that tries it.
"""

import contextlib
import os
import socket
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import click

from ..base.child import NoAnswer, call_in_child
from ..hooks.in_server.rehearsal import Accepted
from ..launch.engine_settings import make_change
from ..launch.findings import Finding
from ..launch.invocation import Invocation
from ..launch.option_mistakes import cause_of, option_mistakes
from ..launch.plan import Plan
from ..trtllm.lookup import find
from ..trtllm.options import known_options, option_names
from .process import CannotProtect, Process
from .survey import plan_before_loading, plan_without_llm_hook

_ACCEPTED = Finding("options", "ok", "TensorRT-LLM accepts these flags and options.")
_UPGRADE = "Upgrade trtllm-harmony-fix."
_SECONDS = 600


class Rehearsal(NamedTuple):
    findings: list[Finding]
    plan: Plan | None = None  # None if the start did not get that far


def rehearse_in_child(invocation: Invocation) -> Rehearsal:
    try:
        return call_in_child(rehearse, invocation, seconds=_SECONDS)
    except NoAnswer as error:
        return Rehearsal([_not_checked(str(error))])


def rehearse(invocation: Invocation) -> Rehearsal:
    os.environ["TRTLLM_NO_USAGE_STATS"] = "1"
    process = Process(invocation)
    try:
        return Rehearsal(_run_command(process), process.plan)
    finally:
        process.hooks.undo()


def _run_command(process: Process) -> list[Finding]:
    invocation = process.invocation
    try:
        command = find("command")
    except Exception as error:
        return [_not_checked(f"cannot be imported here ({cause_of(error.__cause__ or error)})")]
    try:
        process.patch(partial(_with_the_plans_options, process), lambda server: None, lambda refusal: None)
    except CannotProtect as error:
        return [Finding("hooks", "error", str(error))]
    if not process.hooks.is_applied("llm"):
        process.plan = plan_without_llm_hook(process, invocation.engine_settings, invocation.is_gpt_oss)
    if (fit := process.hooks.apply("rehearsal")).state == "unfit":
        return [_not_checked(f"has changed too much ({fit.detail})", _UPGRADE)]
    try:
        with tempfile.TemporaryDirectory() as folder:
            command(args=_beside_a_running_server(invocation, folder), standalone_mode=False)
    except Accepted:
        return [_ACCEPTED]
    except click.UsageError as error:
        return [_wrong_flag(error, invocation)]
    except Exception as error:
        refused = Finding("options", "error", f"TensorRT-LLM refuses this start: {cause_of(error)}.", "Correct that.")
        return option_mistakes(error, invocation, known_options()) or [refused]
    return [_not_checked("ended before it came to a model", "Check the arguments.")]


@contextlib.contextmanager
def _with_the_plans_options(process: Process, engine_settings: dict[str, Any]) -> Iterator[None]:
    process.plan = plan_before_loading(process, engine_settings)
    for change in process.plan.option_changes:
        make_change(engine_settings, change)
    yield


def _beside_a_running_server(invocation: Invocation, folder: str) -> list[str]:
    """The command's arguments, with a free port and a temporary address file in place of the user's.

    Upstream binds its port and writes its address before it reads the options, and a running server may be using both.
    """
    arguments, line, ours = invocation.upstream_arguments(option_names()), invocation.line, []
    if line and "report_addr" in line.flags:
        ours.append(f"--report_addr={folder}/address")
    if line and line.port:
        with socket.create_server(("localhost", 0)) as probe:
            ours.append(f"--port={probe.getsockname()[1]}")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return [*arguments[:end], *ours, *arguments[end:]]


def _wrong_flag(error: click.UsageError, invocation: Invocation) -> Finding:
    flags = getattr(getattr(error, "param", None), "opts", [getattr(error, "option_name", "")])
    place = next(filter(None, map(invocation.place_of_flag, flags)), None)
    message = f"{place}: {error.format_message()}" if place else error.format_message()
    return Finding("flags", "error", message, "See `trtllm-harmony-serve serve --help`.")


def _not_checked(
    cause: str, advice: str = "Run this as the server runs: in its container, with --gpus=all."
) -> Finding:
    return Finding("options", "error", f"The flags and options were not checked, because TensorRT-LLM {cause}.", advice)
