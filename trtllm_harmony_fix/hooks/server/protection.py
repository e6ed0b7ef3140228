"""Puts the guard and the server's hooks in place, and says so."""

import importlib.util
import logging
import sys

from ... import __version__
from ...base.catalogue import HOOKS
from ...base.log import show_log
from ...launch.preflight import NOT_INSTALLED
from ...launch.settings import Settings
from ..patcher import DoesNotFit
from . import guard, startup
from .state import STATE

logger = logging.getLogger(__name__)
_is_protecting = False


class CannotProtect(RuntimeError):
    pass


def require_tensorrt_llm() -> None:
    if "tensorrt_llm" not in sys.modules and not importlib.util.find_spec("tensorrt_llm"):
        raise CannotProtect(f"{NOT_INSTALLED.message} {NOT_INSTALLED.advice}")


def protect() -> None:
    global _is_protecting
    if _is_protecting or STATE.hooks.states:  # importing upstream below can bring us back here
        return
    require_tensorrt_llm()
    STATE.settings = Settings.load()
    show_log()
    _is_protecting = True
    try:
        guard.install(STATE.hooks.new_patcher())
        STATE.hooks.apply([hook for hook in HOOKS if not hook.in_worker], STATE.settings.skip)
        startup.install(STATE.hooks.new_patcher(), announce)
    except DoesNotFit as error:
        STATE.hooks.undo()
        raise CannotProtect(
            f"Not even the guard fits this TensorRT-LLM: {error}. Tool calls could be lost in silence, so this will "
            "not start. Use a newer trtllm-harmony-fix, or stock trtllm-serve with no speculation."
        ) from error
    finally:
        _is_protecting = False


def unprotect() -> None:
    STATE.hooks.undo()
    STATE.announced = False


def announce() -> None:
    if STATE.announced:
        return
    STATE.announced = True
    logger.info(
        "trtllm-harmony-fix %s. The guard is in place (--harmony-unfixed %s).", __version__, STATE.settings.unfixed
    )
    for hook in STATE.hook_report():
        level = logging.INFO if hook["state"] == "applied" else logging.WARNING
        logger.log(level, "Hook %s: %s (%s)", hook["name"], hook["state"], hook["detail"] or hook["target"])
