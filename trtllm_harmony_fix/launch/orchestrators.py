"""Checks, before loading, that the server can give hooks to every rank of the engine and get their reports back."""

from collections.abc import Mapping
from typing import Any

from ..base.speculation import setting
from .engine_settings import count_ranks

_USE_MPI = "To reach the workers, set neither the option orchestrator_type nor the variable TLLM_DISABLE_MPI"


def why_unreachable(
    engine_settings: Any, environment: Mapping[str, str], rpc_incompatibility: str | None
) -> str | None:
    orchestrator = setting(engine_settings, "orchestrator_type")
    if orchestrator == "ray" or environment.get("TLLM_DISABLE_MPI") == "1":
        # Ray passes on the environment, and keeps only the first rank on this machine.
        if count_ranks(engine_settings) == 1 and environment.get("TRTLLM_HARMONY") == "1":
            return None
        return f"under Ray only a single rank can report, and only with TRTLLM_HARMONY=1. {_USE_MPI}"
    if orchestrator == "rpc" and rpc_incompatibility:
        return f"nothing reaches this release's RPC worker ({rpc_incompatibility}). {_USE_MPI}"
    return None
