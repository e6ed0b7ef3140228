"""A rank as trtllm-llmapi-launch starts it: beside the server, sharing none of its environment."""

import os
import pickle
import sys
import time
from pathlib import Path

from mpi4py import MPI
from tensorrt_llm._utils import results_folder

rank = MPI.COMM_WORLD.Get_rank()
if os.environ.get("STANDIN_BARE_RANK") == str(rank):
    sys.modules["trtllm_harmony_fix"] = None  # as on a node where it is not installed
if os.environ.get("STANDIN_FAR_RANK") == str(rank):  # as on a machine that has none of the server's sockets
    from trtllm_harmony_fix.app import reports

    reports._path = lambda address: f"\0{address['name']}-elsewhere"
task = Path(results_folder(), "task")
while not task.exists():
    time.sleep(0.02)
# The first rank unpickles the task, and pickles it again for the others.
MPI.COMM_WORLD.bcast(pickle.loads(task.read_bytes()) if rank == 0 else None)()
while task.exists():
    time.sleep(0.02)
