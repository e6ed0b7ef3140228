"""Checks against a client's JSON Schema.

An ordinary check takes microseconds and runs at once. One that is large, needs a pattern or outlasts a moment goes to a
helper process, because nothing else can be stopped for sure. The first helper gives each check only a short time and
passes the rest to the second, so that checks that never end do not hold up the others.
"""

import asyncio
import contextlib
import hashlib
import pickle
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .schema_check import CannotJudge, Check, Unfinished

__all__ = ["CannotJudge", "SchemaChecker"]

# Seconds of processor time for one check. In the second helper, a larger check gets more.
_AT_ONCE, _FIRST_HELPER, _SECOND_HELPER, _PER_BYTE, _LONGEST = 0.005, 0.02, 0.1, 50e-6, 2.0
_LARGEST_AT_ONCE, _LARGEST_FIRST = 2**16, 2**20  # bytes of schema and value
_REMEMBERED = 4096  # schemas; an agent sends the same tools with every request


class SchemaChecker:
    def __init__(self) -> None:
        self._helpers = (_Helper(), _Helper())
        self._defects: dict[bytes, str | None] = {}

    async def defects(self, schemas: Sequence[Mapping[str, Any]]) -> list[str | None]:
        """Why each schema cannot be used, if it cannot. One that we fail to examine has no defect."""
        found, pause_at = [], time.monotonic() + _AT_ONCE
        for schema in schemas:
            found.append(await self._defect(schema))
            if time.monotonic() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.monotonic() + _AT_ONCE
        return found

    async def violation(self, schema: Mapping[str, Any], text: str) -> str | None:
        """Where the JSON in `text` departs from the schema, if it does. Raises CannotJudge if we cannot tell."""
        return await self._run(schema, _packed(schema), text)

    def close(self) -> None:
        for helper in self._helpers:
            helper.close()

    async def _defect(self, schema: Mapping[str, Any]) -> str | None:
        try:
            packed = _packed(schema)
            key = hashlib.sha256(packed).digest()
            if key not in self._defects:
                defect = await self._run(schema, packed, None)
                if len(self._defects) >= _REMEMBERED:
                    self._defects.clear()
                self._defects[key] = defect
        except CannotJudge:
            return None
        return self._defects[key]

    async def _run(self, schema: Mapping[str, Any], packed: bytes, text: str | None) -> str | None:
        size = len(packed) + len(text or "")
        if size <= _LARGEST_AT_ONCE:
            with contextlib.suppress(Unfinished):
                return Check(_AT_ONCE).run(dict(schema), text)
        if size <= _LARGEST_FIRST:
            with contextlib.suppress(Unfinished):
                return await self._helpers[0].ask(packed, text, _FIRST_HELPER)
        return await self._helpers[1].ask(packed, text, min(_SECOND_HELPER + size * _PER_BYTE, _LONGEST))


class _Helper:
    """A child process, started on first use, and the thread that waits for it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "harmony-schema")
        self._child: subprocess.Popen[bytes] | None = None
        self._closed = False

    async def ask(self, packed: bytes, text: str | None, seconds: float) -> str | None:
        if self._closed:
            raise CannotJudge("The checker is closed.")
        reply = await asyncio.wrap_future(self._thread.submit(self._exchange, (packed, text, seconds)))
        if isinstance(reply, CannotJudge):
            raise reply
        return reply

    def close(self) -> None:
        self._closed = True
        if child := self._child:
            child.kill()
        self._thread.shutdown()
        self._dismiss()

    def _exchange(self, question: tuple[bytes, str | None, float]) -> str | CannotJudge | None:
        if self._closed:
            return CannotJudge("The checker is closed.")
        try:
            if not self._child or self._child.poll() is not None:
                self._dismiss()
                self._child = _start_child()
            assert self._child.stdin and self._child.stdout
            pickle.dump(question, self._child.stdin)
            self._child.stdin.flush()
            reply: str | CannotJudge | None = pickle.load(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self._dismiss()
            return CannotJudge(f"The checker's process gave no answer ({type(error).__name__}).")
        return reply

    def _dismiss(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()
            child.communicate()


def _start_child() -> "subprocess.Popen[bytes]":
    program = f"import sys; sys.path[:] = sys.argv[1:]; from {__package__}.schema_child import main; main()"
    # Its own session keeps the terminal's Ctrl-C from it. It ends when its input closes, however the server ends.
    command = [sys.executable, "-c", program, *filter(None, sys.path)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def _packed(schema: Mapping[str, Any]) -> bytes:
    try:
        return pickle.dumps(dict(schema))
    except RecursionError as error:
        raise CannotJudge("The schema is nested too deeply.") from error
