"""Runs checks against a client's schemas and grammars in helper processes, which can be killed if they hang.

The quick helper gives each check a short time limit. A check that needs longer goes to the slow helper, so that it does
not hold up the others.
"""

import asyncio
import contextlib
import hashlib
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

_KILL_AFTER = 2.0  # seconds on the wall clock, for one check
_KILL_GRAMMAR_AFTER = 60.0  # seconds for a grammar, whose helper may first have to load the vocabulary
_QUICK_SECONDS, _SLOW_SECONDS, _SECONDS_PER_BYTE = 0.02, 0.1, 50e-6  # of processor time
_LARGEST_QUICK = 2**20  # bytes of schema and value
_BATCH = 32  # schemas of one request that may wait ahead of other requests' checks
_SECONDS_A_REQUEST = 0.5  # the time that one request may spend on checking schemas not seen before
_REMEMBERED = 4096  # schemas; an agent sends the same tools with every request


class CannotJudge(Exception):
    """The check reached no verdict. That says nothing about the value."""


class _OutOfTime(CannotJudge):
    """The check used up its processor time, and might finish with more."""


@dataclass
class _Allowance:
    """The time that the helpers may still give to one request."""

    seconds: float = float("inf")


class SchemaChecker:
    def __init__(self) -> None:
        self._quick, self._slow = _Helper(), _Helper()
        self._quick.start_early()
        self.grammars = GrammarChecker()
        self._defects: dict[bytes, asyncio.Task[str | None]] = {}  # tasks, so that requests share a check under way

    async def defects(self, schemas: Sequence[Mapping[str, Any]]) -> list[str | None]:
        """For each schema, why it cannot be used, or None. A schema that could not be checked also gets None."""
        found: list[str | None] = []
        allowance = _Allowance(_SECONDS_A_REQUEST)
        for start in range(0, len(schemas), _BATCH):
            found += await asyncio.gather(*(self._defect(one, allowance) for one in schemas[start : start + _BATCH]))
        return found

    async def violation(self, schema: Mapping[str, Any], text: str) -> str | None:
        """Where the JSON in `text` departs from the schema, if it does. Raises CannotJudge if we cannot tell."""
        return await self._check(_pickled(schema), text, _Allowance())

    def close(self) -> None:
        self._quick.close()
        self._slow.close()
        self.grammars.close()

    async def _defect(self, schema: Mapping[str, Any], allowance: _Allowance) -> str | None:
        def forget_if_failed(task: asyncio.Task[str | None]) -> None:
            if task.cancelled() or task.exception():
                self._defects.pop(key, None)

        try:
            pickled = _pickled(schema)
            key = hashlib.sha256(pickled).digest()
            if key not in self._defects:
                if allowance.seconds < _QUICK_SECONDS:
                    return None
                if len(self._defects) >= _REMEMBERED:
                    self._defects.clear()
                self._defects[key] = asyncio.create_task(self._check(pickled, None, allowance))
                self._defects[key].add_done_callback(forget_if_failed)
            return await asyncio.shield(self._defects[key])
        except CannotJudge:
            return None

    async def _check(self, schema: bytes, text: str | None, allowance: _Allowance) -> str | None:
        size = len(schema) + len(text or "")
        if size <= _LARGEST_QUICK:
            with contextlib.suppress(_OutOfTime):
                return await self._quick.ask(schema, text, _QUICK_SECONDS, allowance)
        return await self._slow.ask(schema, text, _SLOW_SECONDS + size * _SECONDS_PER_BYTE, allowance)


class GrammarChecker:
    """Checks that a client's grammar compiles.

    Its helper process holds the model's vocabulary, so it starts only once a client sends a grammar.
    """

    def __init__(self) -> None:
        self._helper = _Helper("schema_grammar_helper", _KILL_GRAMMAR_AFTER)
        self._defects: dict[bytes, str | None] = {}

    async def defect(self, response_format: Mapping[str, Any], backend: str, seconds: float) -> str | None:
        """Why the backend cannot compile the format in `seconds` of processor time, or None if it can.

        Raises CannotJudge if the check reaches no verdict.
        """
        pickled = _pickled(response_format)
        if (key := hashlib.sha256(backend.encode() + pickled).digest()) not in self._defects:
            defect = await self._helper.ask(pickled, backend, seconds, _Allowance())
            if len(self._defects) >= _REMEMBERED:
                self._defects.clear()
            self._defects[key] = defect
        return self._defects[key]

    def close(self) -> None:
        self._helper.close()


class _Helper:
    """A process that runs a module's `main`, started when needed, and the thread that waits for it."""

    def __init__(self, module: str = "schema_helper", kill_after: float = _KILL_AFTER) -> None:
        self._module, self._kill_after = f"{__package__}.{module}", kill_after
        self._thread = ThreadPoolExecutor(1, "harmony-schema")
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = self._has_answered = False

    def start_early(self) -> None:
        """Start the process now, so that the first check need not wait for it.

        If the start fails, that check tries again and reports the error.
        """
        self._thread.submit(self._running_process)

    async def ask(self, schema: bytes, text: str | None, seconds: float, allowance: _Allowance) -> str | None:
        if self._closed:
            raise CannotJudge("The checker is closed.")
        return await asyncio.wrap_future(self._thread.submit(self._exchange, schema, text, seconds, allowance))

    def close(self) -> None:
        self._closed = True
        self._kill()
        self._thread.shutdown()
        self._discard_process()

    def _exchange(self, schema: bytes, text: str | None, seconds: float, allowance: _Allowance) -> str | None:
        if self._closed:
            raise CannotJudge("The checker is closed.")
        if (seconds := min(seconds, allowance.seconds)) < _QUICK_SECONDS:
            raise CannotJudge("The request has used up its time.")
        started = time.monotonic() if self._has_answered else None  # the helper's start-up is not charged to a request
        # Killing the process ends a blocked write as well as a blocked read, even if the process is stopped.
        watchdog = threading.Timer(self._kill_after, self._kill)
        watchdog.start()
        try:
            process = self._running_process()
            assert process.stdin and process.stdout
            pickle.dump((schema, text, seconds), process.stdin)
            process.stdin.flush()
            reply: str | Exception | None = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self._discard_process()
            raise CannotJudge(f"The helper process gave no answer ({type(error).__name__}).") from error
        finally:
            watchdog.cancel()
            allowance.seconds -= time.monotonic() - started if started else 0
            self._has_answered = True
        if isinstance(reply, Exception):
            raise (_OutOfTime if isinstance(reply, TimeoutError) else CannotJudge)(str(reply))
        return reply

    def _running_process(self) -> subprocess.Popen[bytes]:
        if not self._process or self._process.poll() is not None:
            self._discard_process()
            program = f"import sys; sys.path[:] = sys.argv[1:]; from {self._module} import main; main()"
            self._process = subprocess.Popen(
                [sys.executable, "-c", program, *filter(None, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # keeps the terminal's Ctrl-C from reaching the helper
            )
        return self._process

    def _kill(self) -> None:
        if process := self._process:
            process.kill()

    def _discard_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.communicate()


def _pickled(schema: Mapping[str, Any]) -> bytes:
    try:
        return pickle.dumps(dict(schema))
    except RecursionError as error:
        raise CannotJudge("The schema is nested too deeply.") from error
