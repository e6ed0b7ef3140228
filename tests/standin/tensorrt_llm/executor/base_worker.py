import ctypes
import os
from pathlib import Path

from tensorrt_llm import LIBRARIES
from tensorrt_llm._torch.pyexecutor.model_loader import ModelLoader
from tensorrt_llm._torch.speculative.interface import step_size
from tensorrt_llm._utils import mpi_rank, results_folder
from tensorrt_llm.executor.engine import Engine

RUNNING = []


class BaseWorker:
    """In a process of its own it only reports: the scripts are played in the server's."""

    def __init__(self, limit, engine=None, llm_args=None):
        self._limit, self._engine, self.llm_args = limit, engine, llm_args

    def setup_engine(self):
        """The warm-up writes down the source that NVRTC would be given."""
        if self.llm_args:
            ModelLoader(self.llm_args.speculative_config).load(self.llm_args.model, None)
        self.engine = self._engine or Engine(speculates=False, reuses_blocks=False)
        self.max_seq_len = self._limit
        RUNNING.append(self)
        for library in LIBRARIES:
            library.kernel_source.restype = ctypes.c_char_p
            Path(results_folder(), f"compiled-{mpi_rank()}.cu").write_bytes(library.kernel_source())
        step_size(0)
        if os.environ.get("STANDIN_WARM_UP_FAILS"):
            raise RuntimeError("NVRTC failed")


def worker_main(limit):
    BaseWorker(limit).setup_engine()
