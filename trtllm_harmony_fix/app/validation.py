"""Asks TensorRT-LLM itself whether it accepts a start's flags and options.

The checks ask in a child process, because its import prints, starts MPI, and can end the process that tries it.
"""

import contextlib
import logging
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from ..base.terminal import clipped
from ..hooks.patcher import Installation
from ..hooks.rehearsal import Accepted
from ..launch.findings import Finding
from ..launch.option_mistakes import cause_of, option_mistakes
from ..launch.plan import Plan
from ..trtllm.lookup import find
from ..trtllm.options import known_options

logger = logging.getLogger(__name__)
NOT_STARTING = "trtllm-harmony: not starting, because of the errors above. Nothing has been loaded."
_ACCEPTED = Finding("options", "ok", "TensorRT-LLM accepts these flags and options.")
_SECONDS = 600
# Unlike a start, `python -c` would import from the working folder.
_CHILD = f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as it; it.answer(sys.argv.pop())"


def validate(plan: Plan) -> list[Finding]:
    environment = {name: value for name, value in os.environ.items() if name != "TRTLLM_HARMONY"}
    environment["TRTLLM_NO_USAGE_STATS"] = "1"
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as log:
        Path(folder, "plan").write_bytes(pickle.dumps(plan))
        command = [sys.executable, "-c", _CHILD, folder]
        try:  # the options may be in a pipe that we were given
            done = subprocess.run(command, env=environment, stdout=log, stderr=log, close_fds=False, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            return [_not_checked(f"gave no answer in {_SECONDS} seconds")]
        if (answered := Path(folder, "findings")).exists():
            return pickle.loads(answered.read_bytes())  # type: ignore[no-any-return]
        log.seek(0)
        last_words = clipped(log.read().strip().rpartition("\n")[2], 200)
    return [_not_checked(f"ended with status {done.returncode} ({last_words})")]


def answer(folder: str) -> None:
    """The child's side."""
    plan = pickle.loads(Path(folder, "plan").read_bytes())
    if "report_addr" in plan.line.flags:  # that file may be a running server's
        plan.arguments.append(f"--report_addr={folder}/address")
    Path(folder, "findings").write_bytes(pickle.dumps(_rehearse(plan)))


def stop_on_mistakes(plan: Plan, refusal: Exception) -> None:
    """For a real start. What cannot be traced to a key is left for upstream to report."""
    if mistakes := option_mistakes(refusal, plan, known_options()):
        for mistake in mistakes:
            logger.error("%s: %s %s", mistake.check, mistake.message, mistake.advice)
        sys.exit(NOT_STARTING)


def _rehearse(plan: Plan) -> list[Finding]:
    try:
        command = find("command")
    except Exception as error:
        return [_not_checked(f"cannot be imported here ({cause_of(error.__cause__ or error)})")]
    hooks = Installation()
    if (fit := hooks.apply("rehearsal")).state == "unfit":
        return [_not_checked(f"has changed too much ({fit.detail})", "Upgrade trtllm-harmony-fix.")]
    hooks.apply("front-ends")
    if plan.settings.engine == "no-speculation":
        hooks.apply("llm", _without_speculation)
    try:
        command(args=_on_a_free_port(plan), standalone_mode=False)
    except Accepted:
        return [_ACCEPTED]
    except click.UsageError as error:
        return [_wrong_flag(error, plan)]
    except Exception as error:
        refused = Finding("options", "error", f"TensorRT-LLM refuses this start: {cause_of(error)}.", "Correct that.")
        return option_mistakes(error, plan, known_options()) or [refused]
    return [_not_checked("ended before it came to a model", "Check the arguments.")]


@contextlib.contextmanager
def _without_speculation(engine_settings: dict[str, Any]) -> Iterator[None]:
    engine_settings.pop("speculative_config", None)
    yield


def _on_a_free_port(plan: Plan) -> list[str]:
    """Upstream binds the port before it reads the options, and the server that they are meant for may hold it."""
    arguments = plan.upstream_arguments()
    if not (plan.line and plan.line.port):
        return arguments
    with socket.socket() as probe:
        probe.bind(("localhost", 0))
        end = arguments.index("--") if "--" in arguments else len(arguments)
        return [*arguments[:end], f"--port={probe.getsockname()[1]}", *arguments[end:]]


def _wrong_flag(error: click.UsageError, plan: Plan) -> Finding:
    flags = getattr(getattr(error, "param", None), "opts", [getattr(error, "option_name", "")])
    place = next(filter(None, map(plan.place_of_flag, flags)), None)
    message = f"{place}: {error.format_message()}" if place else error.format_message()
    return Finding("flags", "error", message, "See `trtllm-harmony-serve serve --help`.")


def _not_checked(
    cause: str, advice: str = "Run this as the server runs: in its container, with --gpus=all."
) -> Finding:
    return Finding("options", "error", f"The flags and options were not checked, because TensorRT-LLM {cause}.", advice)
