# Plain LLM-API options, which stock trtllm-serve also takes: the settings of NVIDIA's DGX Spark playbook.
# Draft length 5 may be slower than no speculation.
enable_attention_dp: false
disable_overlap_scheduler: false
enable_autotuner: false
cuda_graph_config:
  max_batch_size: 1
speculative_config:
  decoding_type: Eagle
  max_draft_len: 5
  # The playbook downloads this into the container at every start. By name, it stays in the Hugging Face cache.
  speculative_model_dir: nvidia/gpt-oss-120b-Eagle3-long-context
kv_cache_config:
  free_gpu_memory_fraction: 0.9
  enable_block_reuse: false
