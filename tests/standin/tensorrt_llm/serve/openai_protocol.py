from tensorrt_llm import IS_LATE
from tensorrt_llm.serve._protocol import (  # noqa: F401
    ChatCompletionRequest,
    CompletionRequest,
    DisaggregatedParams,
    ResponsesRequest,
    to_llm_disaggregated_params,
)

if IS_LATE:
    from tensorrt_llm.serve._protocol import ConversationParams, to_llm_conversation_params  # noqa: F401
