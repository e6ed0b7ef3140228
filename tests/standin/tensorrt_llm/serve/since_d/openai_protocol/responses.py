from tensorrt_llm.serve._protocol import ResponsesRequest  # noqa: F401
