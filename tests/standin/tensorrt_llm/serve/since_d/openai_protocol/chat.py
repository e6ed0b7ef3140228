from tensorrt_llm.serve._protocol import ChatCompletionRequest  # noqa: F401
