"""Ends this process at once, with every process that it started. Upstream's own shutdown waits for the engine."""

import contextlib
import logging
import os
from collections.abc import Iterable
from typing import NoReturn

import psutil


def has_ended(process: psutil.Process) -> bool:
    """Whether the process has ended. A zombie counts as ended, since a container may have nothing to reap it."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def with_descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    process_tree = set(processes)
    for process in list(process_tree):
        with contextlib.suppress(psutil.NoSuchProcess):
            process_tree.update(process.children(recursive=True))
    return process_tree


def exit_now(status: int, workers: Iterable[psutil.Process]) -> NoReturn:
    """Kills the workers and all descendants, and exits.

    A worker left behind would keep the GPU's memory. The workers are passed in because under mpirun, or as orphans,
    they are not children of this process.
    """
    logging.shutdown()
    own = psutil.Process()
    children = set(own.children())  # killed last, since the death of MPI's daemon can end this process
    for process in [*with_descendants([own, *workers]) - children - {own}, *children]:
        with contextlib.suppress(psutil.Error):
            process.kill()
    os._exit(status)
