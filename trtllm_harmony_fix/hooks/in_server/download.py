"""Hook `download`: puts our download in place of TensorRT-LLM's, which also fetches `original/` and `metal/`."""

import logging
from pathlib import Path
from typing import Any

from ...launch.download import download
from ...launch.findings import CannotStart
from ...trtllm.lookup import Upstream, locate
from ..patcher import Function, Patcher
from .portable_task import apply_download_hook, portable

logger = logging.getLogger(__name__)


def install(patcher: Patcher) -> None:
    """Replaces the download in this process, and on each machine that this process asks to download the model."""
    patcher.replace(*locate("download_hf_model"), _download_or_stop)
    if Upstream().submit_to_all_workers:

        @patcher.wrap(*locate("submit_to_all_workers"))
        def submit_to_all_workers(original: Function, self: Any, task: Function, *args: Any, **kwargs: Any) -> Any:
            is_download = getattr(task, "__name__", "") == "_node_download_hf_model"
            return original(self, portable(task, apply_download_hook) if is_download else task, *args, **kwargs)


def _download_or_stop(model: str, revision: str | None = None) -> Path:
    try:
        return download(model, revision)
    except CannotStart as error:
        logger.error("%s", error)  # logged here, because upstream drops an error from another machine
        raise SystemExit("trtllm-harmony: not starting, because of the error above. Nothing has been loaded.") from None
