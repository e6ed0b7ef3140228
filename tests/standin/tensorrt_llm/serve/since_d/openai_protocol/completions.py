from tensorrt_llm.serve._protocol import CompletionRequest  # noqa: F401
