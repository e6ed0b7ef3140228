"""Checks against a client's JSON Schema, in child processes.

A schema can take exponential time (a `pattern`, a web of `$ref`), and `re` holds the GIL while it does. So the work
goes to children that die at a time limit. They are started on first use and reused.
"""

import asyncio
import atexit
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..harmony.faults import Fault
from .result import TurnError

TIME_LIMIT = 2.0  # seconds for one check
MAX_CHILDREN = 16
_IDLE_CHILDREN = 1

_threads = ThreadPoolExecutor(MAX_CHILDREN, "harmony-schema")
_idle: list["subprocess.Popen[str]"] = []


class CheckFailed(Exception):
    """The child gave no verdict."""


async def defect(schema: Mapping[str, Any]) -> str | None:
    """Why this schema cannot be used, if it cannot."""
    try:
        return await _ask(schema, None)
    except CheckFailed as error:
        return str(error)


async def violation(schema: Mapping[str, Any], text: str) -> str | None:
    """Where the JSON in `text` departs from the schema, if it does."""
    try:
        return await _ask(schema, text)
    except CheckFailed as error:
        raise TurnError(Fault.SCHEMA_CHECK_FAILED, f"{error} Simplify the schema, or set strict to false.") from error


async def _ask(schema: Mapping[str, Any], text: str | None) -> str | None:
    question = json.dumps({"schema": schema, "text": text})
    return await asyncio.get_running_loop().run_in_executor(_threads, _exchange, question)


def _exchange(question: str) -> str | None:
    child = _take_child()
    assert child.stdin and child.stdout
    try:
        print(question, file=child.stdin, flush=True)
        line = child.stdout.readline()
    except BrokenPipeError:
        line = ""
    if line and len(_idle) < _IDLE_CHILDREN:
        _idle.append(child)
    else:
        _dismiss(child)
    if not line:
        raise CheckFailed(f"The check did not finish within {TIME_LIMIT:g} s.")
    reply = json.loads(line)
    if "error" in reply:
        raise CheckFailed(reply["error"])
    problem: str | None = reply["problem"]
    return problem


def _take_child() -> "subprocess.Popen[str]":
    while True:
        try:
            child = _idle.pop()
        except IndexError:
            break
        if child.poll() is None:
            return child
        _dismiss(child)
    command = [sys.executable, str(Path(__file__).with_name("schema_child.py")), str(TIME_LIMIT)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    # Its own session keeps the terminal's Ctrl-C from it; it ends when its input closes.
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment, start_new_session=True
    )


def _dismiss(child: "subprocess.Popen[str]") -> None:
    child.kill()
    child.communicate()


@atexit.register
def _dismiss_idle() -> None:
    while _idle:
        _dismiss(_idle.pop())
