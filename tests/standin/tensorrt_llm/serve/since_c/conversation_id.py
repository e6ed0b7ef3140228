from tensorrt_llm.serve.openai_protocol import ConversationParams

HEADERS = ("x-session-id", "x-correlation-id", "x-session-affinity", "x-multi-turn-session-id")


def resolve_request_conversation_id(request, headers=None):
    named = next(filter(None, map((headers or {}).get, HEADERS)), None)
    if named and not request.conversation_params:
        request.conversation_params = ConversationParams(conversation_id=named)
    return request.conversation_params and request.conversation_params.conversation_id
