"""The one start-up. The launcher, TRTLLM_HARMONY=1 and `apply()` all run it."""

import dataclasses
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial

from ..base.catalogue import FEATURES
from ..base.keys import KeyRing
from ..base.log import show_log
from ..hooks.in_server.front_ends import has_front_ends
from ..launch.access import key_ring, unenforceable_keys
from ..launch.command_line import CommandLine
from ..launch.findings import CannotStart, log_findings
from ..launch.invocation import Invocation, read_invocation
from ..launch.option_mistakes import option_mistakes
from ..launch.port import wait_for_old_connections
from ..launch.preflight import check_start
from ..launch.settings import Settings
from ..trtllm.lookup import Upstream
from ..trtllm.options import known_options, option_names
from .examination import NOT_INSTALLED, described, examine
from .loading import around_loading, stop_if_refused
from .process import CannotProtect, Process
from .server import add_middleware
from .survey import plan_without_llm_hook
from .workers import is_extra_front_end

_NOT_STARTING = "trtllm-harmony: not starting, because of the errors above. Nothing has been loaded."
_patched: list[Process] = []  # holds this process once it is patched


def start(arguments: Sequence[str] | None = None) -> Process:
    """`arguments` are those of trtllm-serve. A program that builds the LLM and the server itself gives none."""
    if _patched and arguments is None:
        return _patched[0]
    stop()
    os.environ.setdefault("TRTLLM_NO_USAGE_STATS", "1")  # later releases report to NVIDIA unless told not to

    # 1. Read the settings, the recipe and the options file.
    invocation = read_invocation(arguments)

    # 2. Check, in seconds, what would otherwise fail after minutes.
    show_log()
    if arguments is not None:
        _check(invocation)
    _require_tensorrt_llm()
    try:
        keys = key_ring(invocation.settings)
    except CannotStart as error:
        raise CannotProtect(str(error)) from error

    # 3. Patch. TensorRT-LLM stays in charge of the process, and calls back for
    # 4. `around_loading`, which has the plan made and carries it out, and
    # 5. `add_middleware`, once its server is built.
    _patch(process := Process(invocation), keys)
    _require_enforceable_keys(invocation)
    return process


def arguments_for_upstream(process: Process) -> list[str]:
    return process.invocation.upstream_arguments(option_names())


def start_for_a_program() -> dict[str, str]:
    """Runs the start-up for `apply()`, and returns the state of each early hook and switch that can be skipped.

    The program may go on to run trtllm-serve, whose arguments are then left as they are.
    """
    process = start()
    if has_front_ends() and "front-ends" not in process.settings.skip:
        process.early_conditions = dataclasses.replace(process.early_conditions, has_front_ends=True)
        process.hooks.apply("front-ends")
    if process.settings.has_keys:
        watch_the_command(process, partial(_with_enforceable_keys, process.settings))
    return {name: fit.state for name, fit in process.early_fits().items() if FEATURES[name].can_be_skipped}


def stop() -> None:
    while _patched:
        _patched.pop().hooks.undo()


def watch_the_command(process: Process, revise: Callable[[Sequence[str]], list[str]]) -> None:
    """Passes trtllm-serve's arguments through `revise`, if a program that started with none runs that command."""
    if (command := process.hooks.apply("command", revise)).state == "unfit" and process.settings.has_keys:
        raise CannotProtect(f"Keys cannot be enforced here: {command.detail}. Start with trtllm-harmony-serve.")


def _check(invocation: Invocation) -> None:
    if invocation.settings.dry_run:
        examination = examine(invocation)
        print(*examination.findings, "", described(invocation, examination.plan), sep="\n", end="")
        sys.exit(int(examination.would_fail))
    if is_extra_front_end():  # it shares the first front end's port, so the port check would fail
        return
    log_findings(findings := check_start(invocation, wait_for_old_connections))
    _require_tensorrt_llm()
    if any(finding.level == "error" for finding in findings):
        sys.exit(_NOT_STARTING)


def _patch(process: Process, keys: KeyRing) -> None:
    invocation = process.invocation
    _patched.append(process)  # before patching, since importing TensorRT-LLM can call `start` again
    try:
        process.patch(
            partial(around_loading, process), partial(add_middleware, process, keys), partial(_explain, invocation)
        )
    except CannotProtect:
        stop()
        raise
    if invocation.model and not process.hooks.is_applied("llm"):  # a refusal need not wait for the weights
        stop_if_refused(plan_without_llm_hook(process, invocation.engine_settings, invocation.is_gpt_oss).findings)


def _explain(invocation: Invocation, refusal: Exception) -> None:
    """If upstream's refusal can be traced to keys of the options, logs those mistakes and exits.

    Any other refusal is left for upstream to report.
    """
    if mistakes := option_mistakes(refusal, invocation, known_options()):
        log_findings(mistakes)
        sys.exit(_NOT_STARTING)


def _with_enforceable_keys(settings: Settings, arguments: Sequence[str]) -> list[str]:
    """Returns the arguments unchanged. Raises CannotProtect if they would start a server that ignores API keys."""
    _require_enforceable_keys(Invocation(settings, list(arguments), CommandLine.read(arguments)))
    return list(arguments)


def _require_enforceable_keys(invocation: Invocation) -> None:
    if not (invocation.settings.has_keys and invocation.arguments):
        return  # returning here avoids importing upstream's command
    if refusal := unenforceable_keys(invocation, getattr(Upstream().command, "commands", ())):
        raise CannotProtect(f"{refusal.message} {refusal.advice}")


def _require_tensorrt_llm() -> None:
    if "tensorrt_llm" not in sys.modules and not importlib.util.find_spec("tensorrt_llm"):
        raise CannotProtect(f"{NOT_INSTALLED.message} {NOT_INSTALLED.advice}")
