"""What happens just before the weights load, which is the last cheap moment to speak up or to stop."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from ..checkpoint import is_gpt_oss
from ..patcher import DoesNotFit, Patcher, find, method
from . import guard

logger = logging.getLogger(__name__)


def install(patcher: Patcher, announce: Callable[[], None]) -> None:
    try:
        base = find("tensorrt_llm.llmapi.llm", "BaseLLM")
        original = method(base, "__init__", "model")
    except DoesNotFit as error:
        announce()
        logger.warning("Nothing can be checked before the weights load: %s. The guard acts after that.", error)
        return

    @functools.wraps(original)
    def __init__(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        announce()
        if kwargs.get("speculative_config") and is_gpt_oss(model):
            guard.check_before_loading()
        original(self, model, *args, **kwargs)

    patcher.replace(base, "__init__", __init__)
