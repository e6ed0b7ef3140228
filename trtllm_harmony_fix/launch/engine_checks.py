"""Checks for settings that TensorRT-LLM accepts, but that then fail or run badly."""

from collections.abc import Iterator

from ..base import installed
from ..base.releases import Change, Release
from ..base.speculation import setting
from ..kernel.gpu import first_gpu
from .findings import Finding
from .invocation import Invocation
from .merge import scalar


def check_moe_backend(invocation: Invocation, model: str) -> Iterator[Finding]:
    """Reports the MoE backend TRTLLM on a GPU that may not run it. Upstream finds that out only after the download."""
    if setting(invocation.options.get("moe_config"), "backend") != "TRTLLM" or not invocation.is_gpt_oss:
        return
    if (gpu := first_gpu()) and gpu.sm >= 120:
        release = Release(installed.version())
        is_certain = release.is_known and not release.has(Change.MAY_RUN_TRTLLM_MOE)
        place = invocation.place_of(("moe_config", "backend"))
        message = f"{place}: moe_config.backend TRTLLM is for data-centre GPUs, and this one is sm_{gpu.sm}."
        yield Finding("moe", "error" if is_certain else "warning", message, "Remove it, or write CUTLASS.")


def check_cuda_graphs(invocation: Invocation, model: str) -> Iterator[Finding]:
    batch = invocation.engine_settings.get("max_batch_size")
    covered = scalar(setting(invocation.options.get("cuda_graph_config"), "max_batch_size"))
    if isinstance(batch, int) and isinstance(covered, int) and 0 < covered < batch:
        place = invocation.place_of(("cuda_graph_config", "max_batch_size"))
        message = f"{place}: CUDA graphs cover {covered} requests at once, so batches of up to {batch} run without."
        yield Finding("cuda-graphs", "warning", message, f"That is slower. Write {batch} there.")
