"""Chat and what it needs: part of the server up to era C, and of ChatServing in D."""

import json

from fastapi.responses import JSONResponse, StreamingResponse
from tensorrt_llm import ERA, IS_LATE
from tensorrt_llm.executor.postproc_worker import PostprocArgs, PostprocParams
from tensorrt_llm.llmapi import SchedulingParams, tracing
from tensorrt_llm.serve import openai_protocol
from tensorrt_llm.serve import postprocess_handlers as handlers
from tensorrt_llm.serve.harmony_adapter import get_harmony_adapter, text_of
from tensorrt_llm.serve.responses_utils import get_steady_clock_now_in_seconds

from cpu_rig import model as scripted

if IS_LATE:
    from tensorrt_llm.executor.request import DEFAULT_REQUEST_PRIORITY
    from tensorrt_llm.serve import conversation_id, disagg_auth

ENGINE = "llm" if ERA == "A" else "generator"


def refusal(problem, status=400):
    return JSONResponse({"object": "error", "message": str(problem), "code": status}, status)


def generate(engine, prompt, params, stream, args, **more):
    processor = handlers.chat_harmony_streaming_post_processor if stream else handlers.chat_harmony_post_processor
    workers = engine.args.num_postprocess_workers
    postproc = PostprocParams(post_processor=processor, postproc_args=args) if workers and args else None
    params.stop_token_ids = [*(params.stop_token_ids or ()), *get_harmony_adapter().get_stop_tokens()]
    promise = engine.generate_async(
        inputs=prompt, sampling_params=params, streaming=bool(stream), _postproc_params=postproc, **more
    )
    return promise, lambda result: result.outputs[0]._postprocess_result if workers else processor(result, args)


class Chat:
    async def _extract_metrics(self, res, raw_request):
        if res.finished and getattr(self, ENGINE).args.return_perf_metrics:
            state = getattr(raw_request, "state", None)
            times = {name: getattr(state, name, None) for name in ("server_arrival_time", "server_first_token_time")}
            (state.perf_metrics_records if IS_LATE else self.measured).append({"request_id": res.request_id, **times})

    if IS_LATE:

        def _logit_bias_vocab_size(self):
            return getattr(self.model_config, "vocab_size", self.tokenizer.tokenizer.vocab_size)

        def _validate_internal_disagg_request(self, request, raw_request):
            is_protected = disagg_auth.request_requires_internal_disagg_auth(request)
            if is_protected and not self.generator.args.cache_transceiver_config:
                raise ValueError("protected disaggregated fields need cache_transceiver_config")
            headers = None if raw_request is None else raw_request.headers
            disagg_auth.validate_internal_disagg_request(self._internal_disagg_auth_key, request, headers)

    def _engine_arguments(self, request, raw_request):
        more, headers = {"lora_request": request.lora_request}, {} if raw_request is None else raw_request.headers
        if IS_LATE:
            self._validate_internal_disagg_request(request, raw_request)
            conversation_id.resolve_request_conversation_id(request, headers)
            more["conversation_params"] = openai_protocol.to_llm_conversation_params(request.conversation_params)
            more["scheduling_params"] = SchedulingParams(agent_hierarchy=request.agent_hierarchy)
            more["priority"] = DEFAULT_REQUEST_PRIORITY if request.priority is None else request.priority
            more["kv_hints"] = request.kv_hints
        if ERA != "A":
            more["disaggregated_params"] = openai_protocol.to_llm_disaggregated_params(request.disaggregated_params)
            more["trace_headers"] = tracing.extract_trace_headers(headers)
        return more

    async def _answer_gpt_oss(self, request, raw_request):
        async def frames():
            async for result in promise:
                if IS_LATE and not hasattr(raw_request.state, "server_first_token_time"):
                    raw_request.state.server_first_token_time = get_steady_clock_now_in_seconds()
                yield "".join(process(result))
            yield "data: [DONE]\n\n"
            if IS_LATE:
                await self._extract_metrics(promise, raw_request)

        try:
            if IS_LATE and isinstance(request.tool_choice, dict):
                raise ValueError("a named tool_choice is not supported")
            tools = request.tools and [tool.model_dump() for tool in request.tools]
            prompt = (IS_LATE and request.prompt_token_ids) or get_harmony_adapter().openai_to_harmony_tokens(
                request.messages, tools, request.reasoning_effort, request.tool_choice
            )
            size = self._logit_bias_vocab_size() if IS_LATE else self.tokenizer.tokenizer.vocab_size
            params = request.to_sampling_params(size, **{} if ERA == "A" else {"reasoning_parser": "gpt_oss"})
            args = PostprocArgs(tools=tools, tool_choice=request.tool_choice)
            more = self._engine_arguments(request, raw_request)
            promise, process = generate(getattr(self, ENGINE), prompt, params, request.stream, args, **more)
            if request.stream:
                return StreamingResponse(frames(), media_type="text/event-stream")
            if problem := getattr(await promise.aresult(), "error", None):
                raise RuntimeError(problem)
            if ERA != "A":
                await self._extract_metrics(promise, raw_request)
            return JSONResponse(process(promise))
        except Exception as error:
            return refusal(error)

    async def _answer_other_model(self, request):
        """Another model, with no tool parser: the text goes out as it is."""
        prompt = scripted.encode(" ".join(text_of(message["content"]) for message in request.messages))
        promise, _ = generate(
            getattr(self, ENGINE), prompt, request.to_sampling_params(), False, None, cache_salt=request.cache_salt
        )
        output = (await promise.aresult()).outputs[0]
        text = scripted.ENCODING.decode(output.token_ids).removesuffix("<|return|>")
        if not request.stream:
            return JSONResponse({"choices": [{"message": {"content": text}, "finish_reason": "stop"}], "usage": {}})
        choices = [*({"delta": {"content": letter}} for letter in text), {"delta": {}, "finish_reason": "stop"}]
        frames = [f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices]
        return StreamingResponse(iter([*frames, "data: [DONE]\n\n"]), media_type="text/event-stream")
