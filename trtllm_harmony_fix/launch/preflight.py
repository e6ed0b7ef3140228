"""The checks before a start."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ..base.checkpoint import NO_WEIGHTS, local_folder, missing_weights, uses_harmony
from ..kernel.gpu import first_gpu
from .access import check_access
from .download import free_disk
from .engine_checks import check_cuda_graphs, check_moe_backend
from .engine_settings import count_ranks
from .findings import Finding
from .invocation import Invocation
from .memory import GIB, check_memory, published_size
from .port import check_port
from .recipes import draft_of
from .vocabulary import provide_vocabulary

AGENT_PROMPT_TOKENS = 32768


def check_start(invocation: Invocation, judge_port: Callable[[str, int], Finding] = check_port) -> list[Finding]:
    """Runs the checks that need no import of TensorRT-LLM, and so take only seconds. The plan has the other checks."""

    def _port(invocation: Invocation, model: str) -> Iterator[Finding]:
        if invocation.line and invocation.line.port:
            yield judge_port(invocation.line.host, invocation.line.port)

    findings = [*invocation.findings, *check_access(invocation)]
    if checkpoint := invocation.checkpoint:
        checks: list[Callable[[Invocation, str], Iterable[Finding]]] = [_port, _files, _memory, _gpt_oss]
        checks += [check_moe_backend, check_cuda_graphs]
        for check in checks:
            try:
                findings += check(invocation, checkpoint)
            except Exception as error:  # a check that breaks proves nothing about the start
                name = check.__name__.removeprefix("check").strip("_")
                findings.append(
                    Finding(name, "warning", f"Could not be checked: {error!r}.", "Look over those settings.")
                )
    return findings


def check_vocabulary(model: str | None) -> Finding:
    finding = provide_vocabulary(model)
    if finding.level == "warning" and not (model and local_folder(model)):
        return Finding("vocabulary", "ok", "The start will make gpt-oss's list of tokens from the model's files.")
    return finding


def _draft(invocation: Invocation) -> str | None:
    return None if invocation.settings.engine == "no-speculation" else draft_of(invocation.options)


def _files(invocation: Invocation, model: str) -> Iterator[Finding]:
    for check, name in (("model", model), ("draft", _draft(invocation))):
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
    # A config with no weights is enough for dummy weights or a built engine, but a download like that is incomplete.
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


def _memory(invocation: Invocation, model: str) -> Iterable[Finding]:
    return check_memory(model, _draft(invocation), count_ranks(invocation.engine_settings), first_gpu())


def _gpt_oss(invocation: Invocation, model: str) -> Iterator[Finding]:
    settings = invocation.engine_settings
    if not uses_harmony(invocation.is_gpt_oss, os.environ) or settings.get("grpc"):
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
