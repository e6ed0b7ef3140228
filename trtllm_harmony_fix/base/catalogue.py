"""Every hook, described once. The status and the docs come from here. Importing this loads nothing heavy."""

from dataclasses import dataclass

_UPSTREAM = "https://github.com/NVIDIA/TensorRT-LLM"
GUARD_NEEDS = ("serve.openai_server:OpenAIServer",)
_GENERATE = "llmapi.llm:BaseLLM.generate_async(inputs, sampling_params, streaming)"
_ADAPTER = "serve.harmony_adapter:get_harmony_adapter"


@dataclass(frozen=True)
class Hook:
    name: str
    module: str  # under `hooks`; its `install(patcher)` applies the hook
    target: str
    reason: str
    link: str
    removal: str
    needs: tuple[str, ...] = ()  # beyond what the guard needs, in the notation of shapes.py

    @property
    def in_worker(self) -> bool:
        return self.module.startswith("worker.")


HOOKS = (
    Hook(
        name="chat",
        module="server.chat",
        target="OpenAIServer.chat_harmony, BaseLLM.generate_async",
        reason="A damaged header, or the last step of a stream, loses a call with HTTP 200.",
        link=f"{_UPSTREAM}/issues/16377",
        removal="Upstream reads every token, and recovers or reports a damaged call.",
        needs=(
            "async serve.openai_server:OpenAIServer.chat_harmony(request, raw_request)",
            _GENERATE,
            _ADAPTER,
        ),
    ),
    Hook(
        name="responses",
        module="server.responses",
        target="OpenAIServer.openai_responses, BaseLLM.generate_async",
        reason="It streams one token of each step and no call, and reads a call on `analysis` as reasoning.",
        link=f"{_UPSTREAM}/issues/16377",
        removal="Upstream streams every token and call there, and recovers or reports a damaged one.",
        needs=(
            "async serve.openai_server:OpenAIServer.openai_responses(request, raw_request)",
            "async serve.responses_utils:ConversationHistoryStore.store_response(resp, resp_msgs, prev_resp_id)",
            "async serve.responses_utils:ConversationHistoryStore.get_conversation_history()",
            _GENERATE,
            _ADAPTER,
        ),
    ),
    Hook(
        name="request-fields",
        module="server.request_fields",
        target="OpenAIServer.__init__",
        reason="Upstream refuses or ignores fields that agents send.",
        link=f"{_UPSTREAM}/pull/14290",
        removal="Upstream honours tool_choice, strict and a thinking budget for gpt-oss under speculation.",
    ),
    Hook(
        name="history",
        module="server.history",
        target="HarmonyAdapter.harmony_assistant_message, responses_utils._parse_response_input and its caller",
        reason="Earlier reasoning, preambles and calls vanish from the prompt, or lose their channel.",
        link="https://github.com/openai/harmony/issues/62",
        removal="Upstream renders a conversation as the model wrote it.",
        needs=(
            "serve.harmony_adapter:HarmonyAdapter.harmony_assistant_message(assistant_msg, external_tools)",
            "serve.responses_utils:_parse_response_input(input_msg, prev_responses)",
            "serve.responses_utils:_construct_harmony_messages(request, prev_response, prev_msgs)",
        ),
    ),
    Hook(
        name="other-models",
        module="server.other_models",
        target="OpenAIServer.__init__",
        reason="Other models' calls can come back as text, with no sign in the log.",
        link=f"{_UPSTREAM}/issues/17917",
        removal="Upstream reports every such reply, streamed or not.",
    ),
    Hook(
        name="prometheus",
        module="server.prometheus",
        target="OpenAIServer.__init__",
        reason="One scrape of /prometheus/metrics should show lost and repaired calls too.",
        link=f"{_UPSTREAM}/issues/16377",
        removal="No other hook is needed.",
    ),
    Hook(
        name="stream-adapter",
        module="server.stream_adapter",
        target="HarmonyStreamState.process_token_batch",
        reason="For code that calls the adapter itself: one bad token drops the whole batch.",
        link=f"{_UPSTREAM}/issues/10612",
        removal="Upstream's stream parser recovers from a damaged header.",
        needs=(
            "serve.harmony_adapter:HarmonyStreamState.__init__(request_id, encoding, available_tools, tool_choice)",
            "serve.harmony_adapter:HarmonyStreamState.process_token_batch(tokens)",
        ),
    ),
    Hook(
        name="output-adapter",
        module="server.output_adapter",
        target="HarmonyAdapter.harmony_output_to_openai",
        reason="For code that calls the adapter itself: a damaged call is dropped, or returned as raw markup.",
        link=f"{_UPSTREAM}/issues/16377",
        removal="Upstream's parser recovers from a damaged header.",
        needs=(
            "serve.harmony_adapter:HarmonyAdapter.harmony_output_to_openai(harmony_output_tokens, available_tools)",
        ),
    ),
    Hook(
        name="self-test",
        module="server.self_test",
        target="OpenAIServer.__init__",
        reason="/health and /v1/completions bypass Harmony, so neither can see a damaged call.",
        link=f"{_UPSTREAM}/issues/16377",
        removal="Upstream's own start-up check makes a tool call.",
        needs=(
            _GENERATE,
            _ADAPTER,
        ),
    ),
    # After the self-test, whose request shows whether the engine runs in the server's own process.
    Hook(
        name="worker-entry",
        module="server.worker_entry",
        target="executor.proxy.worker_main, BaseWorker.setup_engine",
        reason="The engine runs in other processes, which a patch in the server never reaches.",
        link=f"{_UPSTREAM}/issues/16377",
        removal="Neither worker hook is needed.",
        needs=(
            "executor.proxy:worker_main",
            "executor.base_worker:BaseWorker.setup_engine()",
            "llmapi.llm:BaseLLM.__init__(model)",
        ),
    ),
    Hook(
        name="kernel-repair",
        module="worker.kernel_repair",
        target="the text of mha.cu in TensorRT-LLM's library, in memory",
        reason="The multi-token attention kernel leaves out attention sinks and shifts its window.",
        link=f"{_UPSTREAM}/pull/15739",
        removal="The release is 1.3.0rc21 or later.",
    ),
    Hook(
        name="sampler-audit",
        module="worker.audit",
        target="Eagle3OneModelSampler.update_requests, or SpecSampler's",
        reason="Shows whether accepted tokens reach the request, and how many are accepted per step.",
        link=f"{_UPSTREAM}/issues/16377",
        removal="The cause of that issue is confirmed to lie elsewhere.",
        needs=("_torch.speculative.eagle3:Eagle3OneModelSampler | _torch.speculative.spec_sampler_base:SpecSampler",),
    ),
)
