"""Checks a start, and then runs upstream's command line in this process, so its signals and exit status are its own."""

import functools
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from ...base.catalogue import HOOKS
from ...base.checkpoint import is_gpt_oss
from ...base.log import show_log
from ...launch.examination import described, examine
from ...launch.plan import Plan, make_plan
from ...launch.preflight import check_start
from ...launch.recipes import draft_of
from ..patcher import DoesNotFit, find
from .process import Process
from .protection import CannotProtect, protect, require_tensorrt_llm

logger = logging.getLogger(__name__)
_LEVELS = {"ok": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_is_planned = False


def run_trtllm_serve(arguments: list[str]) -> None:
    plan = _checked_plan(arguments)
    os.environ["TRTLLM_HARMONY"] = "1"  # for child processes, such as Ray's workers; it must precede MPI's start
    process = protect()
    upstream_arguments = _hand_over(plan, process)
    try:
        main = find("tensorrt_llm.commands.serve", "main")
    except DoesNotFit as error:
        raise CannotProtect(f"TensorRT-LLM's own command cannot be loaded: {error}.") from error
    if "--help" not in arguments:
        process.announce()
    main(args=upstream_arguments)  # sys.argv stays ours: later releases start further front ends from it


def check_before_stock_command(command: Any) -> None:
    """Give `TRTLLM_HARMONY=1 trtllm-serve` the launcher's checks and recipes."""
    original = command.main

    @functools.wraps(original)
    def main(args: Sequence[str] | None = None, *more: Any, **options: Any) -> Any:
        if not _is_planned:
            plan = _checked_plan(sys.argv[1:] if args is None else args)
            args = _hand_over(plan, protect())
        return original(args, *more, **options)

    command.main = main


def _hand_over(plan: Plan, process: Process) -> list[str]:
    """Upstream's arguments. If it is going to download gpt-oss or its draft head, it fetches only what it loads."""
    process.settings = plan.settings
    if plan.line and plan.line.model and is_gpt_oss(plan.line.model):
        names = filter(None, [plan.line.model, draft_of(plan.options)])
        if not all(map(os.path.isdir, names)):
            process.hooks.apply([hook for hook in HOOKS if hook.is_for_download], plan.settings.skip)
    return plan.upstream_arguments()


def _checked_plan(arguments: Sequence[str]) -> Plan:
    global _is_planned
    _is_planned = True
    plan = make_plan(arguments)
    if plan.settings.dry_run:
        examination = examine(plan)
        print(*examination.findings, "", described(plan), sep="\n", end="")
        sys.exit(int(examination.would_fail))
    show_log()
    if "TLLM_EXECUTOR_FRONTEND_ID" not in os.environ:  # a further front end shares the first one's port
        findings = check_start(plan)
        for finding in findings:
            logger.log(_LEVELS[finding.level], "%s: %s %s", finding.check, finding.message, finding.advice)
        require_tensorrt_llm()
        if any(finding.level == "error" for finding in findings):
            sys.exit("trtllm-harmony: not starting, because of the errors above. Nothing has been loaded.")
    return plan
