import contextlib
import json
from pathlib import Path
from types import SimpleNamespace

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from tensorrt_llm import ERA
from tensorrt_llm.executor.postproc_worker import PostprocArgs, PostprocParams
from tensorrt_llm.sampling_params import SamplingParams
from tensorrt_llm.serve import postprocess_handlers as handlers
from tensorrt_llm.serve import responses_utils
from tensorrt_llm.serve.harmony_adapter import get_harmony_adapter, text_of
from tensorrt_llm.serve.openai_protocol import ChatCompletionRequest, CompletionRequest, ResponsesRequest, grammar

from cpu_rig import model as scripted

ENGINE = "llm" if ERA == "A" else "generator"


def refusal(problem, status=400):
    return JSONResponse({"object": "error", "message": str(problem), "code": status}, status)


class OpenAIServer:
    def __init__(self, model, tool_parser=None, **engine):
        setattr(self, ENGINE, engine[ENGINE])
        self.__engine, self.model, self.tool_parser, self.measured = engine[ENGINE], Path(model).name, tool_parser, []
        self.model_config = SimpleNamespace(**json.loads(Path(model, "config.json").read_text()))
        self.use_harmony = self.model_config.model_type == "gpt_oss"
        self.enable_store = not self.__engine.args.num_postprocess_workers
        self.conversation_store = responses_utils.ConversationHistoryStore()

        @contextlib.asynccontextmanager
        async def lifespan(_):
            yield
            self.__engine.shutdown()

        self.app = FastAPI(lifespan=lifespan)
        self.app.exception_handler(RequestValidationError)(lambda _, error: refusal(error))
        self.app.get("/health")(lambda: None)
        self.app.get("/v1/models")(lambda: {"data": [{"id": self.model}]})
        self.app.get("/perf_metrics")(lambda: self.measured)
        harmony_chat = self.moved_chat if ERA == "D" else self.chat_harmony
        self.app.post("/v1/chat/completions")(harmony_chat if self.use_harmony else self.openai_chat)
        self.app.post("/v1/completions")(self.openai_completion)
        self.app.post("/v1/responses")(self.openai_responses)
        self.app.get("/v1/responses/{response_id}")(self.get_response)
        if self.__engine.args.return_perf_metrics:
            self.app.get("/prometheus/metrics")(lambda: PlainTextResponse("upstreams_own 1\n"))
        if ERA in "CD":
            self.app.post("/v1/messages")(lambda: {"type": "message"})

    async def __call__(self, host, port):
        await uvicorn.Server(uvicorn.Config(self.app, host, port, log_level="warning")).serve()

    async def _extract_metrics(self, res, raw_request):
        if res.finished and self.__engine.args.return_perf_metrics:
            self.measured.append({"request_id": res.request_id})

    def _generate(self, prompt, params, stream, args, **more):
        processor = handlers.chat_harmony_streaming_post_processor if stream else handlers.chat_harmony_post_processor
        workers = self.__engine.args.num_postprocess_workers
        postproc = PostprocParams(post_processor=processor, postproc_args=args) if workers else None
        params.stop_token_ids = get_harmony_adapter().get_stop_tokens()
        promise = self.__engine.generate_async(
            inputs=prompt, sampling_params=params, streaming=bool(stream), _postproc_params=postproc, **more
        )
        return promise, lambda result: result.outputs[0]._postprocess_result if workers else processor(result, args)

    async def chat_harmony(self, request: ChatCompletionRequest, raw_request: Request):
        async def frames():
            async for result in promise:
                yield "".join(process(result))
            yield "data: [DONE]\n\n"

        try:
            if ERA == "C" and isinstance(request.tool_choice, dict):
                raise ValueError("a named tool_choice is not supported")
            tools = request.tools and [tool.model_dump() for tool in request.tools]
            prompt = get_harmony_adapter().openai_to_harmony_tokens(
                request.messages, tools, request.reasoning_effort, request.tool_choice
            )
            more = {} if ERA == "A" else {"disaggregated_params": request.disaggregated_params}
            args = PostprocArgs(tools=tools, tool_choice=request.tool_choice)
            promise, process = self._generate(
                prompt, request.to_sampling_params(), request.stream, args, lora_request=request.lora_request, **more
            )
            if request.stream:
                return StreamingResponse(frames(), media_type="text/event-stream")
            return JSONResponse(process(await promise.aresult()))
        except Exception as error:
            return refusal(error)

    if ERA == "D":
        moved_chat = chat_harmony
        del chat_harmony

    async def openai_chat(self, request: ChatCompletionRequest, raw_request: Request):
        """Another model, with no tool parser: the text goes out as it is."""
        prompt = scripted.encode(" ".join(text_of(message["content"]) for message in request.messages))
        output = (await self._generate(prompt, request.to_sampling_params(), False, None)[0].aresult()).outputs[0]
        text = scripted.ENCODING.decode(output.token_ids).removesuffix("<|return|>")
        if not request.stream:
            return JSONResponse({"choices": [{"message": {"content": text}, "finish_reason": "stop"}], "usage": {}})
        choices = [*({"delta": {"content": letter}} for letter in text), {"delta": {}, "finish_reason": "stop"}]
        frames = [f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices]
        return StreamingResponse(iter([*frames, "data: [DONE]\n\n"]), media_type="text/event-stream")

    async def openai_completion(self, request: CompletionRequest):
        prompt = scripted.encode(request.prompt) if isinstance(request.prompt, str) else request.prompt
        params = SamplingParams(max_tokens=request.max_tokens, stop_token_ids=[200002, 200012])
        params.include_stop_str_in_output = request.include_stop_str_in_output
        output = (await self.__engine.generate_async(prompt, params).aresult()).outputs[0]
        return {"choices": [{"text": "", "token_ids": output.token_ids, "finish_reason": output.finish_reason}]}

    async def openai_responses(self, request: ResponsesRequest, raw_request: Request):
        try:
            previous = await self.conversation_store.load_response(request.previous_response_id)
            if request.previous_response_id and not previous:
                return refusal("no such response", 404)
            prompt = responses_utils.prompt_for(request, previous, self.conversation_store)
            guided = grammar((request.text or {}).get("format"))
            params = SamplingParams(max_tokens=request.max_output_tokens, guided_decoding=guided)
            promise, process = self._generate(prompt, params, False, PostprocArgs())
            text = process(await promise.aresult())["choices"][0]["message"]["content"]
            output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
            return JSONResponse({"id": request.request_id, "status": "completed", "output": output})
        except Exception as error:
            return refusal(error)

    async def get_response(self, response_id: str):
        stored = await self.conversation_store.load_response(response_id)
        return JSONResponse(stored.model_dump()) if stored else refusal("no such response", 404)
