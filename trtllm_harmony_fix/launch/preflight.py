"""The checks before a start."""

import errno
import math
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..base import installed, shapes
from ..base.catalogue import GUARD_NEEDS, HOOKS
from ..base.checkpoint import is_served_with_harmony, local_folder
from ..kernel.diagnosis import LATER_FIXES, Diagnosis
from ..kernel.gpu import first_gpu
from .findings import Finding
from .kernel_decision import Action, decide
from .memory import check_memory
from .plan import Plan
from .recipes import draft_of
from .settings import Settings
from .vocabulary import provide_vocabulary

AGENT_PROMPT_TOKENS = 32768
NOT_INSTALLED = Finding(
    "tensorrt-llm",
    "error",
    f"TensorRT-LLM is not installed for {sys.executable}.",
    "Install this package inside NVIDIA's container, nvcr.io/nvidia/tensorrt-llm/release. "
    "To see it work with no GPU, run `trtllm-harmony demo`.",
)


def check_start(plan: Plan) -> list[Finding]:
    """All but hook fit and the kernel, which a real start reports as it applies them."""
    findings = list(plan.findings)
    if plan.line and plan.line.model:
        checks: list[Callable[[Plan, str], Iterable[Finding]]] = [_port, _files, _memory, _gpt_oss]
        for check in checks:
            try:
                findings += check(plan, plan.line.model)
            except Exception as error:  # a check that breaks proves nothing about the start
                name = check.__name__.strip("_")
                findings.append(
                    Finding(name, "warning", f"Could not be checked: {error!r}.", "Look over those settings.")
                )
    return findings


def check_hooks(settings: Settings) -> Iterator[Finding]:
    if not installed.package_folder():
        yield NOT_INSTALLED
        return
    release = f"TensorRT-LLM {installed.version() or '(version unknown)'}"
    if problem := shapes.misfit(GUARD_NEEDS, shapes.in_source):
        yield Finding("hooks", "error", f"Not even the guard fits {release}: {problem}.", "Upgrade trtllm-harmony-fix.")
        return
    wanted = [hook for hook in HOOKS if hook.name not in settings.skip]
    unfit = {hook.name: problem for hook in wanted if (problem := shapes.misfit(hook.needs, shapes.in_source))}
    for name, problem in unfit.items():
        advice = "Upgrade trtllm-harmony-fix, or serve without speculation."
        yield Finding("hooks", "warning", f"{name} does not fit {release}: {problem}.", advice)
    if not unfit:
        yield Finding("hooks", "ok", f"All {len(wanted)} that are wanted fit the source of {release}.")


def kernel_findings(diagnosis: Diagnosis, settings: Settings) -> Iterator[Finding]:
    action, reason, is_warning = decide(diagnosis, settings)
    advice = "Upgrading to 1.3.0rc21 or later cures it." if diagnosis.is_defective else ""
    advice = advice or ("Check that this is NVIDIA's container." if is_warning else "")
    yield Finding("kernel", "warning" if is_warning or action is Action.REPAIR else "ok", reason, advice)
    if not diagnosis.is_unknown:
        yield Finding("kernel", "ok", LATER_FIXES)


def _port(plan: Plan, model: str) -> Iterator[Finding]:
    assert plan.line
    host, port = str(plan.line.flags.get("host", "localhost")), str(plan.line.flags.get("port", 8000))
    if not (port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        return  # upstream judges it
    try:
        socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            yield Finding("port", "error", f"{host}:{port} is in use.", "Stop what holds it, or give another --port.")
        else:
            yield Finding("port", "warning", f"Cannot listen on {host}:{port}: {error.strerror}.", "Check --host.")
    else:
        yield Finding("port", "ok", f"{host}:{port} is free.")


def _speculation(plan: Plan) -> dict[str, Any]:
    speculation = plan.options.get("speculative_config")
    return speculation if isinstance(speculation, dict) and plan.settings.engine != "no-speculation" else {}


def _draft(plan: Plan) -> str | None:
    return draft_of({"speculative_config": _speculation(plan)})


def _files(plan: Plan, model: str) -> Iterator[Finding]:
    for check, name in (("model", model), ("draft", _draft(plan))):
        if not name:
            continue
        if folder := local_folder(name):
            if (folder / "config.json").exists():
                yield Finding(check, "ok", f"{folder} is here.")
            else:
                yield Finding(check, "warning", f"{folder} has no config.json.", "Download it again, in full.")
        elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
            advice = "Mount it into the container, or give its Hugging Face name."
            yield Finding(check, "error" if check == "draft" else "warning", f"{name} is not a folder.", advice)
        else:
            advice = f"`hf download {name}` fetches it once; keep ~/.cache/huggingface mounted."
            yield Finding(
                check, "warning", f"{name} is not in the Hugging Face cache, so it must be downloaded.", advice
            )


def _memory(plan: Plan, model: str) -> Iterable[Finding]:
    ranks = math.prod(plan.engine_settings.get(f"{kind}_parallel_size") or 1 for kind in ("tensor", "pipeline"))
    return check_memory(model, _draft(plan), ranks, first_gpu())


def _gpt_oss(plan: Plan, model: str) -> Iterator[Finding]:
    settings = plan.engine_settings
    if not is_served_with_harmony(model) or settings.get("grpc"):
        return
    yield provide_vocabulary(model)
    if _is_greedy(_speculation(plan)):
        message = "With this speculation, decoding is greedy: a request's temperature and top_p do nothing."
        yield Finding("sampling", "warning", message, "If you need sampling, use --harmony-engine no-speculation.")
    limits = {"max_seq_len": settings.get("max_seq_len")}
    if not settings.get("enable_chunked_prefill"):
        limits["max_num_tokens"] = settings.get("max_num_tokens") or 8192
    for name, limit in limits.items():
        if isinstance(limit, int) and limit < AGENT_PROMPT_TOKENS:
            advice = "Set enable_chunked_prefill: true." if name == "max_num_tokens" else "Raise it."
            message = f"{name} refuses prompts over {limit} tokens, which an agent soon reaches."
            yield Finding("prompt-limit", "warning", message, advice)


def _is_greedy(speculation: dict[str, Any]) -> bool:
    is_one_model = str(speculation.get("decoding_type")).startswith("Eagle") and speculation.get(
        "eagle3_one_model", True
    )
    has_switch = "allow_advanced_sampling" in (installed.option_names() or ())
    samples_unasked = not has_switch and installed.module_file("_torch.speculative.spec_sampler_base")
    return bool(is_one_model and not speculation.get("allow_advanced_sampling") and not samples_unasked)
