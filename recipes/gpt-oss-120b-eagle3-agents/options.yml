# Plain LLM-API options, which stock trtllm-serve also takes. A comment gives the reason for each difference from
# NVIDIA's DGX Spark playbook. Nobody has published a run of block reuse and chunked prefill with Eagle3 on a Spark.
#
# Left out:
# - allow_advanced_sampling, which trtllm-harmony-serve sets by itself on releases where it is sound.
# - guided_decoding_backend, which has deadlock reports with Eagle3 (TensorRT-LLM issues 15855 and 19455). JSON answers
#   are still checked and resumed.
enable_attention_dp: false
disable_overlap_scheduler: false
enable_autotuner: false
enable_chunked_prefill: true  # without it, a prompt over max_num_tokens (8192) is refused
cuda_graph_config:
  max_batch_size: 4  # as the batch size
speculative_config:
  decoding_type: Eagle
  max_draft_len: 3  # the playbook has 5; 3 reads fewer experts per step, and the window defect starts at 4
  speculative_model_dir: nvidia/gpt-oss-120b-Eagle3-long-context  # by name, it stays in the Hugging Face cache
kv_cache_config:
  free_gpu_memory_fraction: 0.7  # the playbook has 0.9; the host shares this memory, and freezes when it runs out
  enable_block_reuse: true  # without it, every turn reads the whole history again
