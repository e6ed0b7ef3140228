"""Puts the guard and the server's hooks in place."""

import importlib.util
import sys

from ...base.catalogue import HOOKS
from ...base.log import show_log
from ...launch.preflight import NOT_INSTALLED
from ...launch.settings import Settings
from ..patcher import DoesNotFit
from . import openai_server, startup
from .process import Process

_protected: list[Process] = []  # the record of what is patched: this process, if it is


class CannotProtect(RuntimeError):
    pass


def require_tensorrt_llm() -> None:
    if "tensorrt_llm" not in sys.modules and not importlib.util.find_spec("tensorrt_llm"):
        raise CannotProtect(f"{NOT_INSTALLED.message} {NOT_INSTALLED.advice}")


def protect() -> Process:
    if _protected:  # importing upstream below can also bring us back here
        return _protected[0]
    require_tensorrt_llm()
    _protected.append(process := Process(Settings.load()))
    show_log()
    try:
        openai_server.install(process.hooks.new_patcher(), process)
        at_once = [hook for hook in HOOKS if not (hook.in_worker or hook.is_for_download)]
        process.hooks.apply(at_once, process.settings.skip, process)
        startup.install(process.hooks.new_patcher(), process)
    except BaseException as error:
        unprotect()
        if not isinstance(error, DoesNotFit):
            raise
        raise CannotProtect(
            f"Not even the guard fits this TensorRT-LLM: {error}. Tool calls could be lost in silence, so this will "
            "not start. Use a newer trtllm-harmony-fix, or stock trtllm-serve with no speculation."
        ) from error
    return process


def unprotect() -> None:
    while _protected:
        _protected.pop().hooks.undo()
