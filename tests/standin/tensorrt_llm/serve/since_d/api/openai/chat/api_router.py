from fastapi import APIRouter, Request
from tensorrt_llm.serve._route import Route
from tensorrt_llm.serve.openai_protocol.chat import ChatCompletionRequest

router, harmony_router = APIRouter(route_class=Route), APIRouter(route_class=Route)


@router.post("/v1/chat/completions")
async def openai_chat(request: ChatCompletionRequest, raw_request: Request):
    return await raw_request.app.state.openai_serving_chat.openai_chat(request, raw_request)


@harmony_router.post("/v1/chat/completions")
async def chat_harmony(request: ChatCompletionRequest, raw_request: Request):
    return await raw_request.app.state.openai_serving_chat.chat_harmony(request, raw_request)


def attach_router(app):
    app.include_router(harmony_router if app.state.openai_serving_chat.use_harmony else router)
