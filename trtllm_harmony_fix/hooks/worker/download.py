"""Hook `download`: puts our download in place of TensorRT-LLM's, which also fetches `original/` and `metal/`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...base.log import show_log
from ...launch.download import download
from ...launch.findings import CannotStart
from ..patcher import Patcher, find
from .traveller import download_less, travelling

logger = logging.getLogger(__name__)


def install(patcher: Patcher) -> None:
    """For the server's process, and for each machine that it asks to download."""
    upstream = find("tensorrt_llm.llmapi", "llm_utils")
    patcher.replace(upstream, "download_hf_model", _download_or_stop)
    if submit := getattr(getattr(upstream, "CachedModelLoader", None), "_submit_to_all_workers", None):

        def submit_to_all_workers(self: Any, task: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            is_download = getattr(task, "__name__", "") == "_node_download_hf_model"
            return submit(self, travelling(task, download_less) if is_download else task, *args, **kwargs)

        patcher.replace(upstream.CachedModelLoader, "_submit_to_all_workers", submit_to_all_workers)


def replace_upstreams() -> None:
    show_log()
    find("tensorrt_llm.llmapi", "llm_utils").download_hf_model = _download_or_stop


def _download_or_stop(model: str, revision: str | None = None) -> Path:
    try:
        return download(model, revision)
    except CannotStart as error:
        logger.error("%s", error)  # here, because upstream drops an error from another machine
        raise SystemExit("trtllm-harmony: not starting, because of the error above. Nothing has been loaded.") from None
