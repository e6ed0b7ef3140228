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
# Unlike a start, `python -c` would import from the working folder.
_PROGRAM = f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as it; it.answer(sys.argv.pop())"


class NoAnswer(Exception):
    """Its text can follow a name for the child, as in "the check ended with status 1"."""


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
    """The child's side."""
    copyreg.pickle(MappingProxyType, lambda mapping: (_read_only, (dict(mapping),)))  # pickle has no way of its own
    function, arguments = pickle.loads(Path(folder, "call").read_bytes())
    Path(folder, "result").write_bytes(pickle.dumps(function(*arguments)))


def _read_only(mapping: dict[Any, Any]) -> MappingProxyType[Any, Any]:
    return MappingProxyType(mapping)
