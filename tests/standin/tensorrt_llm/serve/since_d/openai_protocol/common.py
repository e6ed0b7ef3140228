from tensorrt_llm.serve._protocol import ConversationParams, DisaggregatedParams  # noqa: F401
