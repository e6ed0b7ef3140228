"""The checks before a start."""

import errno
import math
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ..base.checkpoint import NO_WEIGHTS, is_served_with_harmony, local_folder, missing_weights
from ..kernel.diagnosis import Diagnosis
from ..kernel.gpu import first_gpu
from .access import check_access
from .download import free_disk
from .engine_checks import check_cuda_graphs, check_moe_backend
from .findings import Finding
from .kernel_decision import KernelAction, decide
from .memory import GIB, check_memory, published_size
from .plan import Plan
from .recipes import draft_of
from .settings import Settings
from .vocabulary import provide_vocabulary

AGENT_PROMPT_TOKENS = 32768


def check_start(plan: Plan) -> list[Finding]:
    """All but hook fit and the kernel, which a real start reports as it applies them."""
    findings = [*plan.findings, *check_access(plan)]
    if checkpoint := plan.checkpoint:
        checks: list[Callable[[Plan, str], Iterable[Finding]]] = [_port, _files, _memory, _gpt_oss]
        checks += [check_moe_backend, check_cuda_graphs]
        for check in checks:
            try:
                findings += check(plan, checkpoint)
            except Exception as error:  # a check that breaks proves nothing about the start
                name = check.__name__.removeprefix("check").strip("_")
                findings.append(
                    Finding(name, "warning", f"Could not be checked: {error!r}.", "Look over those settings.")
                )
    return findings


def kernel_findings(diagnosis: Diagnosis, settings: Settings) -> Iterator[Finding]:
    action, reason, is_warning = decide(diagnosis, settings)
    if diagnosis.is_defective:
        advice = "TensorRT-LLM 1.3.0rc21 and later do not have that defect."
    elif diagnosis.is_unknown:
        advice = "Check that this is NVIDIA's container." if is_warning else ""
    else:
        advice = "1.3.0rc29 and later also mend rarer ones, which are not looked for here."
    yield Finding("kernel", "warning" if is_warning or action is KernelAction.REPAIR else "ok", reason, advice)


def check_vocabulary(model: str | None) -> Finding:
    finding = provide_vocabulary(model)
    if finding.level == "warning" and not (model and local_folder(model)):
        return Finding("vocabulary", "ok", "The start will make gpt-oss's list of tokens from the model's files.")
    return finding


def _port(plan: Plan, model: str) -> Iterator[Finding]:
    if not (plan.line and (port := plan.line.port)):
        return
    host = plan.line.host
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            yield Finding("port", "error", f"{host}:{port} is in use.", "Stop what holds it, or give another --port.")
        else:
            yield Finding("port", "warning", f"Cannot listen on {host}:{port}: {error.strerror}.", "Check --host.")
    else:
        yield Finding("port", "ok", f"{host}:{port} is free.")


def _draft(plan: Plan) -> str | None:
    return None if plan.settings.engine == "no-speculation" else draft_of(plan.options)


def _files(plan: Plan, model: str) -> Iterator[Finding]:
    for check, name in (("model", model), ("draft", _draft(plan))):
        if not name:
            continue
        if os.path.isdir(name):
            yield _given_folder(check, Path(name))
        elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
            advice = "Mount it into the container, or give its Hugging Face name."
            yield Finding(check, "error" if check == "draft" else "warning", f"{name} is not a folder.", advice)
        else:
            yield _in_the_cache(check, name)


def _given_folder(check: str, folder: Path) -> Finding:
    missing = missing_weights(folder) if (folder / "config.json").exists() else ["config.json"]
    # A config alone is enough for dummy weights or a built engine, but no download ends like that.
    was_downloaded = (folder / ".cache" / "huggingface").is_dir() or folder.parent.name == "snapshots"
    if missing and (missing != [NO_WEIGHTS] or was_downloaded):
        return Finding(check, "warning", f"{folder} lacks {missing[0]}.", "Download it again, in full.")
    return Finding(check, "ok", f"{folder} is here.")


def _in_the_cache(check: str, name: str) -> Finding:
    if (folder := local_folder(name)) and not missing_weights(folder):
        return Finding(check, "ok", f"{folder} is here.")
    if folder:
        return Finding(check, "warning", f"{name} is only partly downloaded.", "The start fetches the rest.")
    message, size, free = f"{name} is not in the Hugging Face cache.", published_size(name), free_disk()
    if size:
        message += f" It takes about {size / GIB:.0f} GiB, and {free / GIB:.0f} GiB of disk is free."
    advice = "Make room first." if size > free else "The start downloads it; keep ~/.cache/huggingface mounted."
    return Finding(check, "warning", message, advice)


def _memory(plan: Plan, model: str) -> Iterable[Finding]:
    ranks = math.prod(plan.engine_settings.get(f"{kind}_parallel_size") or 1 for kind in ("tensor", "pipeline"))
    return check_memory(model, _draft(plan), ranks, first_gpu())


def _gpt_oss(plan: Plan, model: str) -> Iterator[Finding]:
    settings = plan.engine_settings
    if not is_served_with_harmony(model) or settings.get("grpc"):
        return
    yield check_vocabulary(model)
    limits = {"max_seq_len": settings.get("max_seq_len")}
    if not settings.get("enable_chunked_prefill"):
        limits["max_num_tokens"] = settings.get("max_num_tokens") or 8192
    for name, limit in limits.items():
        if isinstance(limit, int) and limit < AGENT_PROMPT_TOKENS:
            advice = "Set enable_chunked_prefill: true." if name == "max_num_tokens" else "Raise it."
            message = f"{name} refuses prompts over {limit} tokens, which an agent soon reaches."
            yield Finding("prompt-limit", "warning", message, advice)
