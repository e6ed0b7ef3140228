"""Finds a server that is running on this machine, by its command line."""

import os
import urllib.parse
from typing import NamedTuple

import psutil

from ..base.files import BadInput
from ..launch.command_line import OPTIONS_FILE, CommandLine
from ..launch.settings import SettingError
from .serve_arguments import invocation_of, split_arguments

_COMMANDS = ("trtllm-harmony-serve", "trtllm-serve")


class RunningServer(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]
    url: str | None = None


def running_server(url: str | None) -> RunningServer | None:
    """The server on this machine that listens on the URL's port or, with no URL, the first server found."""
    wanted = urllib.parse.urlsplit(url) if url else None
    if wanted and wanted.hostname not in ("localhost", "127.0.0.1", "::1"):
        return None
    for process in psutil.process_iter():
        try:
            found = _server_in(process)
        except (psutil.Error, BadInput, SettingError):
            continue  # the process has ended, is another user's, or is about to refuse its own arguments
        if found and (not wanted or urllib.parse.urlsplit(found.url or "").port == wanted.port):
            return found
    return None


def _server_in(process: psutil.Process) -> RunningServer | None:
    words = process.cmdline()
    start = next((index + 1 for index, word in enumerate(words[:2]) if os.path.basename(word) in _COMMANDS), None)
    if start is None or not (given := CommandLine.read(arguments := words[start:])):
        return None
    environment, folder = process.environ(), process.cwd()
    # The server's files are read again by this process, so its relative paths are resolved from its working folder.
    if isinstance(options := given.flags.get(OPTIONS_FILE), str) and not os.path.isabs(options):
        arguments += [f"--{OPTIONS_FILE}", os.path.join(folder, options)]
    variables = environment | split_arguments(arguments)[1]
    if (keys := variables.get("TRTLLM_HARMONY_API_KEY_FILE", "").strip()) and not keys.startswith(("/", "~")):
        arguments += ["--harmony-api-key-file", os.path.join(folder, keys)]
    recipe = variables.get("TRTLLM_HARMONY_RECIPE")
    if recipe and not os.path.isabs(recipe) and os.path.exists(path := os.path.join(folder, recipe)):
        arguments += ["--harmony-recipe", path]
    line = invocation_of(arguments, environment).line  # the port may be the recipe's
    return RunningServer(arguments, environment, f"http://localhost:{line.port}") if line and line.port else None
