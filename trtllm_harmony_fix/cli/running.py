"""Finds a server that is running on this machine, by its command line."""

import os
import urllib.parse
from typing import NamedTuple

import psutil

from ..launch.command_line import OPTIONS_FILE, CommandLine

_COMMANDS = ("trtllm-harmony-serve", "trtllm-serve")


class RunningServer(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]
    url: str | None = None


def running_server(url: str | None) -> RunningServer | None:
    """The first, or the one that listens on this URL's port."""
    wanted = urllib.parse.urlsplit(url) if url else None
    if wanted and wanted.hostname not in ("localhost", "127.0.0.1", "::1"):
        return None
    for process in psutil.process_iter():
        try:
            found = _server_in(process)
        except psutil.Error:
            continue  # it has ended, or is another user's
        if found and (not wanted or urllib.parse.urlsplit(found.url or "").port == wanted.port):
            return found
    return None


def _server_in(process: psutil.Process) -> RunningServer | None:
    words = process.cmdline()
    start = next((index + 1 for index, word in enumerate(words[:2]) if os.path.basename(word) in _COMMANDS), None)
    if start is None or not (line := CommandLine.read(words[start:])) or not str(line.flags.get("port", 0)).isdigit():
        return None
    arguments = words[start:]
    if isinstance(options := line.flags.get(OPTIONS_FILE), str) and not os.path.isabs(options):
        arguments = [*arguments, f"--{OPTIONS_FILE}", os.path.join(process.cwd(), options)]
    return RunningServer(arguments, process.environ(), f"http://localhost:{line.flags.get('port', 8000)}")
