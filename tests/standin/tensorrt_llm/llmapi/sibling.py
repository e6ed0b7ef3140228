"""A rank as trtllm-llmapi-launch starts it: beside the server, sharing none of its environment."""

import os
import pickle
import sys
import time
from pathlib import Path

from mpi4py import MPI
from tensorrt_llm._utils import results_folder

if os.environ.get("STANDIN_BARE_RANK") == str(MPI.COMM_WORLD.Get_rank()):
    sys.modules["trtllm_harmony_fix"] = None  # as on a node where it is not installed
task = Path(results_folder(), "task")
while not task.exists():
    time.sleep(0.02)
pickle.loads(task.read_bytes())()
while task.exists():
    time.sleep(0.02)
