"""The one start-up. The launcher, TRTLLM_HARMONY=1 and `apply()` all run it."""

import contextlib
import importlib.util
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ..base.checkpoint import at_revision, is_gpt_oss
from ..base.log import show_log
from ..hooks.kernel_repair import UNVERIFIED
from ..launch.access import unenforceable_keys
from ..launch.command_line import CommandLine
from ..launch.download import fetch_config
from ..launch.kernel_decision import KernelAction
from ..launch.plan import Plan, make_plan
from ..launch.preflight import check_start
from ..launch.settings import Settings
from ..launch.vocabulary import needs_weights_first
from ..serving.guard import stop_if_unfixed
from ..trtllm.lookup import Upstream
from ..trtllm.options import came_after_acceptance
from . import worker
from .engine import confirm_kernel, load_vocabulary, prepare_engine, stop_if_never_repaired, stopping_at_a_bad_report
from .examination import NOT_INSTALLED, described, examine
from .process import Process
from .server import add_middleware
from .validation import NOT_STARTING, stop_on_mistakes
from .workers import is_further_front_end

logger = logging.getLogger(__name__)
_LEVELS = {"ok": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_patched: list[Process] = []  # this process, once it is


class CannotProtect(RuntimeError):
    pass


def start(arguments: Sequence[str] | None = None) -> Process:
    """`arguments` are those of trtllm-serve. A program that builds the LLM and the server itself gives none."""
    if _patched and arguments is None:
        return _patched[0]
    stop()

    # 1. Plan: read the settings, the recipe and the options file.
    plan = make_plan(arguments)

    # 2. Check, in seconds, what would otherwise fail after minutes.
    show_log()
    if arguments is not None:
        _check(plan)
    _require_tensorrt_llm()

    # 3. Patch. TensorRT-LLM stays in charge of the process, and calls back for
    # 4. `_around_loading`, as the weights load, and
    # 5. `add_middleware`, once its server is built.
    _patch(process := Process(plan))
    _require_enforceable_keys(plan)
    return process


def stop() -> None:
    while _patched:
        _patched.pop().hooks.undo()


def _check(plan: Plan) -> None:
    if plan.settings.dry_run:
        examination = examine(plan)
        print(*examination.findings, "", described(plan), sep="\n", end="")
        sys.exit(int(examination.would_fail))
    if is_further_front_end():  # it shares the first one's port
        return
    findings = check_start(plan)
    for finding in findings:
        logger.log(_LEVELS[finding.level], "%s: %s %s", finding.check, finding.message, finding.advice)
    _require_tensorrt_llm()
    if any(finding.level == "error" for finding in findings):
        sys.exit(NOT_STARTING)


def _patch(process: Process) -> None:
    plan = process.plan
    _patched.append(process)  # first, since importing TensorRT-LLM can bring us back to `start`
    if (guard := process.hooks.apply("server", partial(add_middleware, process))).state == "unfit":
        stop()
        raise CannotProtect(
            f"Not even the guard fits this TensorRT-LLM: {guard.detail}. Tool calls could be lost in silence, so this "
            "will not start. Use a newer trtllm-harmony-fix, or stock trtllm-serve with no speculation."
        )
    if (loading := process.hooks.apply("llm", partial(_around_loading, process))).state == "unfit":
        process.announce()
        if plan.settings.engine == "no-speculation":
            stop()
            raise CannotProtect(f"Speculation cannot be turned off: {loading.detail}. Remove it from the YAML.")
        logger.warning("The kernel cannot be checked or repaired: %s.", loading.detail)
    process.apply("stream-adapter", process.metrics)
    process.apply("output-adapter", process.metrics)
    process.apply("worker-entry", worker.current_orders)
    process.apply("worker-setup", worker.around_setup)
    if plan.line:
        process.apply("front-ends")
        process.apply("port")
        process.apply("option-errors", partial(stop_on_mistakes, plan))
    if plan.model:
        fetch_config(plan.model, plan.revision)
    if loading.state == "unfit":
        stop_if_never_repaired(process, loading.detail)
    if plan.downloads_gpt_oss:
        process.apply("download")


@contextlib.contextmanager
def _around_loading(process: Process, engine_settings: dict[str, Any]) -> Iterator[None]:
    """Judge the kernel and give the workers their orders. Then the weights load, and the workers report."""
    process.announce()
    model, revision = engine_settings["model"], engine_settings.get("revision")
    fetch_config(model, revision)
    if not (must_wait := needs_weights_first(checkpoint := at_revision(model, revision))):
        load_vocabulary(process, checkpoint)
    if prepare_engine(process, engine_settings):
        stop_if_unfixed(process.settings.unfixed, process.unfixed_routes)
    try:
        with stopping_at_a_bad_report(process):
            yield
    except Exception as error:
        if process.kernel_action is KernelAction.REPAIR and came_after_acceptance(error):
            logger.error("The engine failed to start with its kernel edited. %s", UNVERIFIED)
        raise
    process.workers.hear()
    if is_gpt_oss(checkpoint):
        confirm_kernel(process, engine_settings)
    if must_wait:
        load_vocabulary(process, at_revision(model, revision))


def watch_the_command(process: Process, revise: Callable[[Sequence[str]], list[str]]) -> None:
    """For a start that had no arguments. The program may still go on to run trtllm-serve."""
    if (command := process.hooks.apply("command", revise)).state == "unfit" and process.settings.api_key:
        raise CannotProtect(f"Keys cannot be enforced here: {command.detail}. Start with trtllm-harmony-serve.")


def with_enforceable_keys(settings: Settings, arguments: Sequence[str]) -> list[str]:
    """The arguments as they came. Raises CannotProtect if they would start a server that takes no notice of keys."""
    _require_enforceable_keys(Plan(settings, list(arguments), CommandLine.read(arguments)))
    return list(arguments)


def _require_enforceable_keys(plan: Plan) -> None:
    if not (plan.settings.api_key and plan.arguments):
        return  # without loading the command
    if refusal := unenforceable_keys(plan, getattr(Upstream().command, "commands", ())):
        raise CannotProtect(f"{refusal.message} {refusal.advice}")


def _require_tensorrt_llm() -> None:
    if "tensorrt_llm" not in sys.modules and not importlib.util.find_spec("tensorrt_llm"):
        raise CannotProtect(f"{NOT_INSTALLED.message} {NOT_INSTALLED.advice}")
