import os
import sys


def mpi_rank():
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD.Get_rank() if mpi else 0


def mpi_comm():
    return sys.modules["mpi4py.MPI"].COMM_WORLD


def results_folder():
    return os.environ.get("STANDIN_RESULTS")
