# Plain LLM-API options, which stock trtllm-serve also takes. A comment gives the reason for each difference from
# NVIDIA's DGX Spark playbook. There is no speculative_config: no gain from it has been measured on a Spark.
enable_attention_dp: false
disable_overlap_scheduler: false
enable_autotuner: false
enable_chunked_prefill: true  # without it, a prompt over max_num_tokens (8192) is refused
guided_decoding_backend: xgrammar  # without it, response_format has no grammar
cuda_graph_config:
  max_batch_size: 4  # as the batch size
kv_cache_config:
  free_gpu_memory_fraction: 0.7  # the playbook has 0.9; the host shares this memory, and freezes when it runs out
  enable_block_reuse: true  # without it, every turn reads the whole history again
