from tensorrt_llm.serve._protocol import to_llm_conversation_params, to_llm_disaggregated_params  # noqa: F401
