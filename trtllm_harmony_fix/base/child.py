"""Calls one of our functions in a new Python process, which may print, crash or hang without harming this one."""

import copyreg
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

from .terminal import clipped

T = TypeVar("T")
# `python -c` puts the working folder on sys.path. The program removes it, to import what a real start would.
_PROGRAM = f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as it; it.answer(sys.argv.pop())"


class NoAnswer(Exception):
    """The child crashed or timed out. The message completes a sentence, as in "the check ended with status 1"."""


def call_in_child(function: Callable[..., T], *arguments: Any, seconds: float) -> T:
    environment = {name: value for name, value in os.environ.items() if name != "TRTLLM_HARMONY"}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as log:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments)))
        command = [sys.executable, "-c", _PROGRAM, folder]
        try:  # descriptors stay open, because a start's options may be in a pipe
            done = subprocess.run(command, env=environment, stdout=log, stderr=log, close_fds=False, timeout=seconds)
        except subprocess.TimeoutExpired:
            raise NoAnswer(f"gave no answer in {seconds:g} seconds") from None
        if (result := Path(folder, "result")).exists():
            return pickle.loads(result.read_bytes())  # type: ignore[no-any-return]
        log.seek(0)
        last_line = clipped(log.read().strip().rpartition("\n")[2], 200)
    raise NoAnswer(f"ended with status {done.returncode} ({last_line})")


def answer(folder: str) -> None:
    """Runs in the child: calls the function that is pickled in `folder`, and pickles its result there."""
    # pickle cannot handle a MappingProxyType by itself
    copyreg.pickle(MappingProxyType, lambda mapping: (_read_only, (dict(mapping),)))
    function, arguments = pickle.loads(Path(folder, "call").read_bytes())
    Path(folder, "result").write_bytes(pickle.dumps(function(*arguments)))


def _read_only(mapping: dict[Any, Any]) -> MappingProxyType[Any, Any]:
    return MappingProxyType(mapping)
