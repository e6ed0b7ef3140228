"""Settings that TensorRT-LLM accepts, and that then fail or run badly."""

from collections.abc import Iterator

from ..base import installed
from ..base.checkpoint import is_gpt_oss
from ..base.speculation import setting
from ..kernel.gpu import first_gpu
from .findings import Finding
from .merge import scalar
from .plan import Plan

_DATA_CENTRE_MOE = "_torch.modules.fused_moe.fused_moe_trtllm_gen"


def check_moe_backend(plan: Plan, model: str) -> Iterator[Finding]:
    """Upstream finds this out only after the download, as it builds the model."""
    if setting(plan.options.get("moe_config"), "backend") != "TRTLLM" or not is_gpt_oss(model):
        return
    if (gpu := first_gpu()) and gpu.sm >= 120:
        source = installed.module_file(_DATA_CENTRE_MOE)
        is_certain = source and b"not support SM120" in source.read_bytes()
        place = plan.place_of(("moe_config", "backend"))
        message = f"{place}: moe_config.backend TRTLLM is for data-centre GPUs, and this one is sm_{gpu.sm}."
        yield Finding("moe", "error" if is_certain else "warning", message, "Remove it, or write CUTLASS.")


def check_cuda_graphs(plan: Plan, model: str) -> Iterator[Finding]:
    batch = plan.engine_settings.get("max_batch_size")
    covered = scalar(setting(plan.options.get("cuda_graph_config"), "max_batch_size"))
    if isinstance(batch, int) and isinstance(covered, int) and 0 < covered < batch:
        place = plan.place_of(("cuda_graph_config", "max_batch_size"))
        message = f"{place}: CUDA graphs cover {covered} requests at once, so batches of up to {batch} run without."
        yield Finding("cuda-graphs", "warning", message, f"That is slower. Write {batch} there.")
