"""The options that tests use. As upstream's do, each class refuses a key that it does not have."""

from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveInt


class Strict(BaseModel, extra="forbid"):
    pass


class KvCacheConfig(Strict):
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    free_gpu_memory_fraction: float = 0.9
    max_tokens: int | None = None
    host_cache_size: int | None = None
    max_attention_window: list[int] | None = None
    tokens_per_block: int = 32
    dtype: str = "auto"
    use_kv_cache_manager_v2: bool = False


class CudaGraphConfig(Strict):
    batch_sizes: list[int] | None = None
    max_batch_size: int = 0
    enable_padding: bool = False


class MoeConfig(Strict):
    backend: Literal["AUTO", "CUTLASS", "TRTLLM", "TRITON"] = "AUTO"


class DecodingConfig(Strict):
    decoding_type: Literal["Eagle", "Eagle3", "MTP", "NGram", "DraftTarget", "AUTO"]
    max_draft_len: PositiveInt | None = None
    speculative_model: str | None = Field(
        None, validation_alias=AliasChoices("speculative_model", "speculative_model_dir")
    )
    eagle3_one_model: bool = True
    mtp_eagle_one_model: bool = True
    num_nextn_predict_layers: int = 1
    max_matching_ngram_size: int = 2
    allow_advanced_sampling: bool = False
    use_relaxed_acceptance_for_thinking: bool = False
    use_dynamic_tree: bool = False
    eagle_choices: Any = None


class TorchLlmArgs(Strict):
    backend: str = "pytorch"
    speculative_config: DecodingConfig | None = None
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    cuda_graph_config: CudaGraphConfig | None = None
    moe_config: MoeConfig = MoeConfig()
    max_batch_size: int | None = None
    max_num_tokens: int | None = None
    max_seq_len: int | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    num_postprocess_workers: int = 0
    stream_interval: int = 1
    perf_metrics_max_requests: int = 0
    enable_chunked_prefill: bool = False
    enable_attention_dp: bool = False
    enable_autotuner: bool = True
    enable_lora: bool = False
    disable_overlap_scheduler: bool = False
    return_perf_metrics: bool = False
    gather_generation_logits: bool = False
    trust_remote_code: bool = False
    attn_backend: str = "TRTLLM"
    sampler_type: str = "auto"
    guided_decoding_backend: Literal["xgrammar", "llguidance"] | None = None
    orchestrator_type: str | None = None
    revision: str | None = None
    cache_transceiver_config: Any = None
    kv_connector_config: Any = None
    lora_config: Any = None
    env_overrides: Any = None
