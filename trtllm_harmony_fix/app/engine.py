"""What happens round the loading of the weights. Just before it is the last cheap moment to change course."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Iterator
from typing import Any

from ..base.checkpoint import at_revision, is_gpt_oss, is_served_with_harmony
from ..base.speculation import Speculation
from ..hooks import kernel_repair
from ..kernel.diagnosis import Diagnosis, diagnose_installed
from ..kernel.edits import DEFECTIVE
from ..kernel.gpu import first_gpu
from ..launch.kernel_decision import KernelAction, decide
from ..launch.memory import shares_memory
from ..launch.vocabulary import SET_IT, provide_vocabulary
from ..serving.middleware import ROUTE_OF_SWITCH
from ..trtllm.draftless import may_reuse_blocks
from ..trtllm.sampling import told_to_sample
from ..trtllm.vocabulary import upstream_vocabulary
from .exits import exit_now
from .orchestrators import count_ranks, why_unreachable
from .process import Process

logger = logging.getLogger(__name__)
_EVERY = 0.25  # seconds
_WAYS_ON = (
    "Start with --harmony-engine no-speculation, or put the same image, with this package, on every machine. "
    "--harmony-engine stock speculates all the same, and can damage tool calls."
)


def load_vocabulary(process: Process, model: Any) -> None:
    """Upstream would load it at the first request."""
    if not is_served_with_harmony(model) or not any(map(process.is_on, ROUTE_OF_SWITCH)):
        return
    if (finding := provide_vocabulary(model)).level == "error":
        raise SystemExit(f"trtllm-harmony: {finding.message} {finding.advice}")
    try:
        upstream_vocabulary()
    except Exception as error:
        raise SystemExit(f"trtllm-harmony: the vocabulary could not be loaded: {error}. {SET_IT}") from error


def prepare_engine(process: Process, engine_settings: dict[str, Any]) -> bool:
    """It may change the settings' speculation, or take it out. True if gpt-oss is going to speculate."""
    settings = process.settings
    is_ours = is_gpt_oss(at_revision(engine_settings["model"], engine_settings.get("revision")))
    process.diagnosis, process.kernel_action = None, KernelAction.NONE
    if is_ours:
        process.diagnosis, process.kernel_action = _judge_kernel(process, engine_settings)
    if process.kernel_action is KernelAction.NO_SPECULATION or settings.engine == "no-speculation":
        engine_settings.pop("speculative_config", None)
    speculation = Speculation.of(engine_settings)
    speculates = bool(speculation)
    is_changed = is_ours and speculates and settings.engine != "stock"
    if is_changed:
        engine_settings["speculative_config"] = told_to_sample(engine_settings)
    is_mended = is_ours and settings.engine != "stock"
    reuses_blocks = is_mended and may_reuse_blocks(engine_settings)
    is_wanted = {
        "kernel-repair": process.kernel_action is KernelAction.REPAIR,
        "sampler-audit": is_changed,
        "per-request": speculates and settings.per_request,
        "finish-prefill": reuses_blocks and bool(engine_settings.get("enable_chunked_prefill")),
        "draft-budget": is_mended and bool(speculation and speculation.is_one_model),
        # A pipeline's later ranks size their chunks without `_schedule`, and would disagree with the first.
        "step-budget": reuses_blocks and int(engine_settings.get("pipeline_parallel_size") or 1) == 1,
        "finish-shutdown": is_mended,
        "request-errors": is_mended,
        "postprocess-errors": is_mended and bool(int(engine_settings.get("num_postprocess_workers") or 0)),
        "release-weights": is_ours and shares_memory(first_gpu()),
    }
    hooks = [name for name, wanted in is_wanted.items() if wanted and name not in settings.skip]
    ranks = count_ranks(engine_settings)
    is_heard = (is_ours or bool(hooks)) and "worker-entry" not in settings.skip
    uses_kernel = process.diagnosis is not None and process.diagnosis.in_use is not False
    process.workers.give_orders(ranks if is_heard else 0, hooks, judge_kernel=is_changed and uses_kernel)
    return is_ours and speculates


def stop_if_never_repaired(process: Process, cause: str) -> None:
    """For a start that cannot act before the weights load. It need not load them to learn that."""
    plan = process.plan
    if not (plan.model and is_gpt_oss(plan.checkpoint)) or process.settings.engine == "stock":
        return
    if Speculation.of(plan.engine_settings) and not diagnose_installed(plan.engine_settings).is_harmless:
        way_on = "Remove speculative_config from the options, which --harmony-engine no-speculation cannot do here."
        raise SystemExit(_refusal(f"the attention kernel of rank 0 cannot be repaired ({cause})", way_on))


@contextlib.contextmanager
def stopping_at_a_bad_report(process: Process) -> Iterator[None]:
    """The workers report before they load the weights, so a start that will be refused need not wait for those."""
    has_loaded = threading.Event()

    def watch() -> None:
        while not has_loaded.wait(_EVERY):
            if doubt := _reported_doubt(process, has_loaded=False):
                logger.critical("%s", _refusal(doubt))
                exit_now(1, process.workers.processes.copy().values())

    if process.plan.line:  # another program than trtllm-serve gets SystemExit after the load, which it can catch
        threading.Thread(target=watch, name="harmony-kernel-reports", daemon=True).start()
    try:
        yield
    finally:
        has_loaded.set()


def confirm_kernel(process: Process, engine_settings: Any) -> bool:
    """For gpt-oss, once its engine runs: whether the kernel is right on every rank. If not, only `stock` goes on."""
    if process.diagnosis is None:
        process.diagnosis = diagnose_installed(engine_settings)
    if not (doubt := _doubt(process, process.diagnosis)):
        return True
    if process.settings.engine != "stock":
        raise SystemExit(_refusal(doubt))
    return False


def kernel_status(process: Process) -> dict[str, Any]:
    status: dict[str, Any] = {"action": process.kernel_action.value}
    if diagnosis := process.diagnosis:
        status |= diagnosis.to_json()
        if process.kernel_action is KernelAction.REPAIR:
            status |= {name: "edited" for name, state in diagnosis.defects.items() if state == DEFECTIVE}
            status |= {"verified_on_gpu": False, "warning": kernel_repair.UNVERIFIED}
    return status


def _refusal(doubt: str, ways_on: str = _WAYS_ON) -> str:
    return f"trtllm-harmony: not serving, because speculation is on and {doubt}. {ways_on}"


def _doubt(process: Process, diagnosis: Diagnosis) -> str | None:
    if process.kernel_action is not KernelAction.REPAIR and not diagnosis.is_harmless:
        return "the attention kernel of rank 0 was not repaired before the weights loaded"
    return _reported_doubt(process, has_loaded=True)


def _reported_doubt(process: Process, *, has_loaded: bool) -> str | None:
    for report in (reports := process.workers.reports):
        if report["kernel_is_right"] is False:
            cause = report["hooks"].get("kernel-repair", {}).get("detail") or "its library differs from the server's"
            return f"rank {report['rank']} on {report['host']} has not repaired its attention kernel ({cause})"
    is_silence_final = has_loaded or not all(report["is_on_every_rank"] for report in reports)
    if process.kernel_action is KernelAction.REPAIR and is_silence_final and (silent := process.workers.silent_ranks):
        return f"rank {', '.join(map(str, silent))} has not reported that it repaired its attention kernel"
    return None


def _judge_kernel(process: Process, engine_settings: dict[str, Any]) -> tuple[Diagnosis, KernelAction]:
    diagnosis = diagnose_installed(engine_settings)
    if decide(diagnosis, process.settings).action is KernelAction.REPAIR:
        obstacle = why_unreachable(engine_settings, has_entry=process.is_on("worker-entry"))
        diagnosis = dataclasses.replace(diagnosis, obstacle=obstacle or kernel_repair.obstacle_here())
    action, reason, is_warning = decide(diagnosis, process.settings)
    logger.log(logging.WARNING if is_warning else logging.INFO, "%s", reason)
    if action is KernelAction.NO_SPECULATION:
        diagnosis = dataclasses.replace(diagnosis, in_use=False, in_use_reason="speculation was turned off")
    return diagnosis, action
