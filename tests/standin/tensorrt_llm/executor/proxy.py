"""Starts the engine's workers in the way that STANDIN_LAUNCH names."""

import functools
import os
import pickle
import sys
import time
from pathlib import Path

from tensorrt_llm._utils import results_folder
from tensorrt_llm.executor import rpc_proxy
from tensorrt_llm.executor.base_worker import BaseWorker, worker_main


def start_workers(args, executor):
    is_rpc = getattr(args, "orchestrator_type", None) == "rpc"
    first = rpc_proxy.RpcWorker.main_task if is_rpc else worker_main
    count, task = args.tensor_parallel_size, functools.partial(first, executor.padded_limit)
    launch = os.environ.get("STANDIN_LAUNCH")
    if launch == "spawn":
        from mpi4py.futures import MPIPoolExecutor

        pool = MPIPoolExecutor(max_workers=count, path=sys.path)
        for future in [pool.submit(_together, task) for _ in range(count)]:
            future.result()
        return pool
    if launch == "siblings":
        Path(results_folder(), "task.part").write_bytes(pickle.dumps(task))
        Path(results_folder(), "task.part").rename(Path(results_folder(), "task"))
        while len(list(Path(results_folder()).glob("compiled-*"))) < count:
            time.sleep(0.02)
        return None
    return BaseWorker(executor.padded_limit, executor.engine, args).setup_engine()


def _together(task):
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()  # or one rank could take both tasks
    task()
