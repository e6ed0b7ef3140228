"""Hook `release-weights`: once the weights are loaded, their files leave the page cache.

On a Spark that cache and the GPU share one pool, and TensorRT-LLM sizes the KV cache by what is free.
"""

import gc
import logging
import os
from pathlib import Path
from typing import Any

from ...base.checkpoint import WEIGHT_SUFFIXES, local_folder
from ...launch.recipes import DRAFT_KEYS
from ...trtllm.lookup import locate
from ..patcher import Function, Patcher

logger = logging.getLogger(__name__)


def install(patcher: Patcher) -> None:
    @patcher.wrap(*locate("load_weights"))
    def load(original: Function, self: Any, checkpoint_dir: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = original(self, checkpoint_dir, *args, **kwargs)
        speculation = getattr(self, "spec_config", None)
        drafts = [getattr(speculation, key, None) for key in DRAFT_KEYS]
        gc.collect()  # a page stays while any tensor still maps it
        for name in filter(None, [checkpoint_dir, *drafts]):
            try:
                _release(local_folder(name))
            except OSError as error:
                logger.warning("The files of %s stay in the page cache, which shrinks the KV cache: %s", name, error)
        return loaded


def _release(folder: Path | None) -> None:
    for path in folder.iterdir() if folder else ():
        if path.suffix in WEIGHT_SUFFIXES:
            with path.open("rb") as file:
                os.fdatasync(file.fileno())  # a page of a fresh download stays until it has been written
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
