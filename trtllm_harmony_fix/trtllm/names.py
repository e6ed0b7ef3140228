"""Where each thing that we use lives, in every era of TensorRT-LLM. The first place that has it wins.

A place reads `module:Class.name(parameter, ...)`, with the module named from inside `tensorrt_llm`, and with the
parameters that we rely on. One with no module starts at the OpenAIServer.
"""

_CHAT = "app.state.openai_serving_chat"
_ADAPTER = "serve.harmony_adapter"
_SPECULATIVE = "_torch.speculative"
PLACES = {
    # What the hooks replace.
    "run_command": ("commands.serve:main.main",),
    "build_llm": ("llmapi.llm:BaseLLM.__init__(model)",),
    "serve_command": ("commands.serve:serve",),
    "load_model": ("llmapi.llm:BaseLLM._build_model",),
    "serve_images": ("commands.serve:launch_visual_gen_server",),
    "try_cancel": ("_torch.pyexecutor.py_executor:PyExecutor._try_cancel_request(request)",),
    "schedule": ("_torch.pyexecutor.py_executor:PyExecutor._schedule",),
    "fetch_requests": (
        "_torch.pyexecutor.py_executor:PyExecutor._fetch_and_enqueue_requests"
        "(waiting_queue, total_num_active_requests)",
    ),
    "enqueue_request": ("executor.worker:GenerationExecutorWorker._enqueue_request",),
    "filter_response": ("executor.worker:GenerationExecutorWorker._engine_response_callback(response)",),
    "rpc_submit": ("executor.rpc_worker:RpcWorker.submit(request)",),
    "postprocess_loop": ("executor.postproc_worker:PostprocWorker._mainloop",),
    "server_class": ("serve.openai_server:OpenAIServer",),
    "build_stream_state": (
        f"{_ADAPTER}:HarmonyStreamState.__init__(request_id, encoding, available_tools, tool_choice)",
    ),
    "process_token_batch": (f"{_ADAPTER}:HarmonyStreamState.process_token_batch(tokens)",),
    "harmony_output_to_openai": (
        f"{_ADAPTER}:HarmonyAdapter.harmony_output_to_openai(harmony_output_tokens, available_tools)",
    ),
    "download_hf_model": ("llmapi.llm_utils:download_hf_model(model, revision)",),
    "submit_to_all_workers": ("llmapi.llm_utils:CachedModelLoader._submit_to_all_workers",),
    "worker_main": ("executor.proxy:worker_main",),
    "rpc_worker": ("executor.rpc_proxy:RpcWorker",),
    "setup_engine": ("executor.base_worker:BaseWorker.setup_engine",),
    "generate_with_salt": ("llmapi.llm:BaseLLM.generate_async(cache_salt)",),
    "hash_cache_salt": ("llmapi.llm:get_cache_salt_id",),
    "response_store": ("serve.responses_utils:ConversationHistoryStore",),
    "load_response": ("serve.responses_utils:ConversationHistoryStore.load_response(resp_id)",),
    "sampler_class": (f"{_SPECULATIVE}.eagle3:Eagle3OneModelSampler", f"{_SPECULATIVE}.spec_sampler_base:SpecSampler"),
    "prepare_sampling": (f"{_SPECULATIVE}.interface:SpecMetadata.populate_sampling_params_for_one_model(requests)",),
    "force_acceptance": (f"{_SPECULATIVE}.interface:SpecWorkerBase._apply_force_accepted_tokens(num_accepted_tokens)",),
    "load_weights": ("_torch.pyexecutor.model_loader:ModelLoader.load(checkpoint_dir)",),
    "command_sockets": ("commands.serve:socket",),
    # What we call.
    "responses_request_class": ("serve.openai_protocol:ResponsesRequest",),
    "command": ("commands.serve:main",),
    "options_class": ("llmapi.llm_args:TorchLlmArgs",),
    # Never called, only looked for. This function shows that a release has the fix of PR 12673, which is otherwise all
    # C++.
    "stores_only_computed_blocks": ("bindings.internal.testing:simulate_prefill_completion_only_use_for_testing",),
    "rpc_main_task": ("executor.rpc_proxy:RpcWorker.main_task",),
    "request_error": ("executor.utils:RequestError",),
    "error_response": ("executor.postproc_worker:ErrorResponse", "executor.utils:ErrorResponse"),
    "mpi_rank": ("_utils:mpi_rank",),
    "generate_async": ("llmapi.llm:BaseLLM.generate_async(inputs, sampling_params, streaming)",),
    "request_class": ("serve.openai_protocol:ChatCompletionRequest",),
    "to_sampling_params": (
        "serve.openai_protocol:ChatCompletionRequest.to_sampling_params",
        "serve.openai_protocol.chat:ChatCompletionRequest.to_sampling_params",
    ),
    "grammar_class": ("sampling_params:GuidedDecodingParams",),
    "to_engine_disaggregated": ("serve.openai_protocol:to_llm_disaggregated_params",),
    "from_engine_disaggregated": ("serve.openai_protocol:to_disaggregated_params",),
    "to_engine_conversation": ("serve.openai_protocol:to_llm_conversation_params",),
    "resolve_conversation": ("serve.conversation_id:resolve_request_conversation_id",),
    "scheduling_class": ("llmapi:SchedulingParams",),
    "trace_headers": ("llmapi.tracing:extract_trace_headers",),
    "postproc_params": ("executor.postproc_worker:PostprocParams",),
    "postproc_args": ("executor.postproc_worker:PostprocArgs",),
    "harmony_adapter": (f"{_ADAPTER}:get_harmony_adapter",),
    # What we read on a server.
    "llm": ("generator", "llm", f"{_CHAT}.generator"),
    "uses_harmony": ("use_harmony", f"{_CHAT}.use_harmony"),
    "model": ("model", f"{_CHAT}.model"),
    "model_config": ("model_config", f"{_CHAT}.model_config"),
    "middleware": ("app.user_middleware",),
    "is_running": ("generator._check_health", "llm._check_health"),
    "tool_parser": ("tool_parser",),
    "role": ("server_role",),
    "vocabulary_size": (f"{_CHAT}._logit_bias_vocab_size", "_logit_bias_vocab_size", "tokenizer.tokenizer.vocab_size"),
    "extract_metrics": (f"{_CHAT}._extract_metrics", "_extract_metrics"),
    "check_disaggregated": (f"{_CHAT}._validate_internal_disagg_request", "_validate_internal_disagg_request"),
    "scheduling_params": (f"{_CHAT}._get_scheduling_params",),
    "trusts_kv_hints": ("app.state.trust_kv_hints",),
    "front_ends": tuple(f"{llm}.args.num_serve_frontends" for llm in ("generator", f"{_CHAT}.generator")),
    "stores_responses": ("enable_store",),
    "clock": (f"{_CHAT}._adjusted_steady_clock.now", "serve.responses_utils:get_steady_clock_now_in_seconds"),
}
