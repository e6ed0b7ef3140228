"""Runs one server as a child process, and leaves nothing of it behind."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from ..app.exits import has_ended
from ..check.client import Client, Unreachable

_PR_SET_PDEATHSIG = 1
_STOP_SECONDS = 60.0
_POLL_SECONDS = 0.25


class DidNotStart(Exception):
    pass


@contextlib.contextmanager
def serving(
    arguments: Sequence[str], environment: Mapping[str, str], log: Path, timeout: float, waited: Callable[[float], None]
) -> Iterator[str]:
    """Starts a server, yields its URL once it is healthy, and stops it afterwards.

    While the server starts, `waited` is called repeatedly with the seconds so far.
    """
    # A port of its own keeps other clients out of the measurements, and upstream cannot bind one that was just in use.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "trtllm_harmony_fix.cli.serve", *arguments]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    prctl = ctypes.CDLL(None).prctl
    with open(log, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),  # for when we are killed outright
        )
    try:
        _wait_until_healthy(process, url := f"http://127.0.0.1:{port}", timeout, waited)
        yield url
    finally:
        _stop(process)


def _wait_until_healthy(
    process: "subprocess.Popen[bytes]", url: str, timeout: float, waited: Callable[[float], None]
) -> None:
    started = time.monotonic()
    while process.poll() is None:
        with contextlib.suppress(Unreachable):
            if Client(url, api_key=None, timeout=5).get("/health").status == 200:
                return
        if (seconds := time.monotonic() - started) > timeout:
            raise DidNotStart(f"it was not ready after {timeout:g} s, the limit of --start-timeout")
        waited(seconds)
        time.sleep(_POLL_SECONDS)
    raise DidNotStart(f"it did not start, and ended with status {process.returncode}")


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Stops the server, and waits for its workers too, because the next start needs the GPU's memory.

    A second Ctrl-C skips the graceful stop, and kills them at once.
    """
    processes = _server_processes(process.pid)
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        processes |= _server_processes(process.pid)
        for member in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        deadline = time.monotonic() + _STOP_SECONDS
        while not all(map(has_ended, processes)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _server_processes(leader: int) -> set[psutil.Process]:
    """Every process in the server's session, with its descendants.

    A worker that outlives the server stays in the session. One that leaves the session is found as a descendant.
    """
    processes = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == leader:
                processes |= {process, *process.children(recursive=True)}
    return processes
