"""Whether our orders can reach every rank of the engine, and their reports come back. It is known before loading."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from ..trtllm.lookup import locate, misfit

_PARALLELISM = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")
_USE_MPI = "To have it repaired, set neither the option orchestrator_type nor the variable TLLM_DISABLE_MPI"


def count_ranks(engine_settings: Mapping[str, Any]) -> int:
    sizes = (str(engine_settings.get(name)) for name in _PARALLELISM)
    return math.prod(int(size) for size in sizes if size.isdecimal())  # YAML may have quoted them


def why_unreachable(
    engine_settings: Mapping[str, Any], lookup: Callable[[str], object] = locate, *, has_entry: bool
) -> str | None:
    if not has_entry:
        return "the hook worker-entry is not in place, so nothing reaches the engine's worker"
    orchestrator = engine_settings.get("orchestrator_type")
    if orchestrator == "ray" or os.environ.get("TLLM_DISABLE_MPI") == "1":
        # Ray passes on the environment, and keeps only the first rank on this machine.
        if count_ranks(engine_settings) == 1 and os.environ.get("TRTLLM_HARMONY") == "1":
            return None
        return f"under Ray only a single rank can report, and only with TRTLLM_HARMONY=1. {_USE_MPI}"
    if orchestrator == "rpc" and (problem := misfit(["rpc_main_task"], lookup)):
        return f"nothing reaches this release's RPC worker ({problem}). {_USE_MPI}"
    return None
