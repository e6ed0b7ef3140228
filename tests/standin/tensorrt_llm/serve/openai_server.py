import contextlib
import json
import os
from pathlib import Path
from types import SimpleNamespace

import uvicorn
from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from tensorrt_llm import ERA, IS_LATE
from tensorrt_llm.executor.postproc_worker import PostprocArgs
from tensorrt_llm.executor.utils import RequestError
from tensorrt_llm.sampling_params import SamplingParams
from tensorrt_llm.serve import responses_utils
from tensorrt_llm.serve._chat import ENGINE, Chat, generate, refusal
from tensorrt_llm.serve._protocol import to_llm_disaggregated_params
from tensorrt_llm.serve.openai_protocol import ChatCompletionRequest, CompletionRequest, ResponsesRequest

from cpu_rig import model as scripted

if IS_LATE:
    from tensorrt_llm.serve._route import Route
    from tensorrt_llm.serve.perf_metrics import PerfMetricsMiddleware
if ERA == "D":
    from tensorrt_llm.serve.api.openai.chat import api_router
    from tensorrt_llm.serve.api.openai.chat.serving import ChatServing
else:
    from tensorrt_llm.serve.responses_utils import get_steady_clock_now_in_seconds  # noqa: F401


class OpenAIServer(object if ERA == "D" else Chat):
    def __init__(self, model, tool_parser=None, internal_disagg_auth_key=None, **engine):
        setattr(self, ENGINE, engine[ENGINE])
        self.__engine, self.model, self.tool_parser, self.measured = engine[ENGINE], Path(model).name, tool_parser, []
        self.tokenizer, self._internal_disagg_auth_key = self.__engine.tokenizer, internal_disagg_auth_key
        self.model_config = SimpleNamespace(**json.loads(Path(model, "config.json").read_text()))
        self.use_harmony = self.model_config.model_type == "gpt_oss"
        self.enable_store = not (
            self.__engine.args.num_postprocess_workers or os.environ.get("TRTLLM_RESPONSES_API_DISABLE_STORE")
        )
        self.conversation_store = responses_utils.ConversationHistoryStore()

        @contextlib.asynccontextmanager
        async def lifespan(_):
            yield
            self.__engine.shutdown()

        self.app = FastAPI(lifespan=lifespan)
        self.app.exception_handler(RequestValidationError)(lambda _, error: refusal(error))
        if IS_LATE:
            self.app.router.route_class = Route
            self.app.state.trust_kv_hints = os.environ.get("TRTLLM_TRUST_KV_HINTS") == "1"
            if self.__engine.args.return_perf_metrics:
                self.app.add_middleware(PerfMetricsMiddleware, written=self.measured)
        self.app.add_middleware(responses_utils.ServerArrivalTimeMiddleware)
        self.register_routes()

    def register_routes(self):
        router = APIRouter(route_class=Route) if ERA == "D" else self.app
        router.get("/health")(lambda: None)
        router.get("/v1/models")(lambda: {"data": [{"id": self.model}]})
        router.get("/perf_metrics")(lambda: self.measured)
        router.post("/v1/completions")(self.openai_completion)
        router.post("/v1/responses")(self.openai_responses)
        router.get("/v1/responses/{response_id}")(self.get_response)
        if self.__engine.args.return_perf_metrics:
            router.get("/prometheus/metrics")(lambda: PlainTextResponse("upstreams_own 1\n"))
        if IS_LATE and not self.use_harmony:
            router.post("/v1/messages")(lambda: {"type": "message"})
        if ERA == "D":
            shared = ("model", "generator", "tokenizer", "model_config", "use_harmony")
            self.app.state.openai_serving_chat = ChatServing(
                internal_disagg_auth_key=self._internal_disagg_auth_key,
                **{name: getattr(self, name) for name in shared},
            )
            api_router.attach_router(self.app)
            self.app.include_router(router)
        else:
            router.post("/v1/chat/completions")(self.chat_harmony if self.use_harmony else self.openai_chat)

    async def __call__(self, host, port, sockets=None):
        await uvicorn.Server(uvicorn.Config(self.app, host, port, log_level="warning")).serve(sockets)

    async def chat_harmony(self, request: ChatCompletionRequest, raw_request: Request):
        return await self._answer_gpt_oss(request, raw_request)

    async def openai_chat(self, request: ChatCompletionRequest, raw_request: Request):
        return await self._answer_other_model(request)

    if ERA == "D":
        del chat_harmony, openai_chat
        _validate_internal_disagg_request = Chat._validate_internal_disagg_request

    async def openai_completion(self, request: CompletionRequest):
        prompt = scripted.encode(request.prompt) if isinstance(request.prompt, str) else request.prompt
        params = SamplingParams(
            max_tokens=request.max_tokens, stop_token_ids=[200002, 200012], logprobs=request.logprobs
        )
        params.include_stop_str_in_output = request.include_stop_str_in_output
        params.return_context_logits = request.return_context_logits
        if request.logit_bias is not None:
            params.embedding_bias = range(scripted.VOCABULARY_SIZE if IS_LATE else self.tokenizer.tokenizer.vocab_size)
        role = to_llm_disaggregated_params(request.disaggregated_params)
        try:
            result = await self.__engine.generate_async(prompt, params, disaggregated_params=role).aresult()
        except RequestError as error:
            return refusal(error)
        if problem := getattr(result, "error", None):
            return refusal(problem)
        output = result.outputs[0]
        return {"choices": [{"text": "", "token_ids": output.token_ids, "finish_reason": output.finish_reason}]}

    async def openai_responses(self, request: ResponsesRequest, raw_request: Request):
        try:
            previous = await self.conversation_store.load_response(request.previous_response_id)
            if request.previous_response_id and not previous:
                return refusal("no such response", 404)
            prompt = responses_utils.prompt_for(request, previous, self.conversation_store)
            params = request.to_sampling_params()
            promise, process = generate(self.__engine, prompt, params, False, PostprocArgs())
            text = process(await promise.aresult())["choices"][0]["message"]["content"]
            output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
            return JSONResponse({"id": request.request_id, "status": "completed", "output": output})
        except Exception as error:
            return refusal(error)

    async def get_response(self, response_id: str):
        stored = await self.conversation_store.load_response(response_id)
        return JSONResponse(stored.model_dump()) if stored else refusal("no such response", 404)
