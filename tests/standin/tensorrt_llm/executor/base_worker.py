import ctypes
import os
from pathlib import Path

from tensorrt_llm import LIBRARIES
from tensorrt_llm._torch.speculative.interface import step_size
from tensorrt_llm._utils import mpi_rank, results_folder


class BaseWorker:
    def setup_engine(self):
        """The warm-up: it writes down the source that NVRTC would be given."""
        for library in LIBRARIES:
            library.kernel_source.restype = ctypes.c_char_p
            Path(results_folder(), f"compiled-{mpi_rank()}.cu").write_bytes(library.kernel_source())
        step_size(0)
        if os.environ.get("STANDIN_WARM_UP_FAILS"):
            raise RuntimeError("NVRTC failed")


def worker_main():
    BaseWorker().setup_engine()
