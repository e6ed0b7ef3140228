"""Every hook, described once. The status and the docs come from here. Importing this loads nothing heavy."""

from dataclasses import dataclass

_UPSTREAM = "https://github.com/NVIDIA/TensorRT-LLM"
GUARD_NEEDS = ("serve.openai_server:OpenAIServer",)
_ENGINE = (
    "llmapi.llm:BaseLLM.generate_async(inputs, sampling_params, streaming)",
    "serve.openai_protocol:ChatCompletionRequest.to_sampling_params()"
    " | serve.openai_protocol.chat:ChatCompletionRequest.to_sampling_params()",
)


@dataclass(frozen=True)
class Hook:
    name: str
    target: str
    reason: str
    link: str
    removal: str
    module: str = ""  # under `hooks`, with an `install`. Without one, the hook is a switch in the middleware.
    needs: tuple[str, ...] = ()  # beyond what the guard needs, in the notation of shapes.py

    @property
    def in_worker(self) -> bool:
        return self.module.startswith("worker.") and not self.is_for_download

    @property
    def is_for_download(self) -> bool:
        """It is applied only to a start that may download gpt-oss."""
        return self.name == "download"


HOOKS = (
    Hook(
        name="chat",
        target="POST /v1/chat/completions",
        reason="A damaged header, or the last step of a stream, loses a call with HTTP 200.",
        link=f"{_UPSTREAM}/issues/16377",
        removal="Upstream reads every token, and recovers or reports a damaged call.",
        needs=_ENGINE,
    ),
    Hook(
        name="responses",
        target="/v1/responses, and its store",
        reason="It streams one token of each step and no call, and reads a call on `analysis` as reasoning.",
        link=f"{_UPSTREAM}/issues/16377",
        removal="Upstream streams every token and call there, and recovers or reports a damaged one.",
        needs=_ENGINE,
    ),
    Hook(
        name="messages",
        target="POST /v1/messages and /v1/messages/count_tokens",
        reason="No release serves Anthropic's API for gpt-oss, so Claude Code cannot use it.",
        link=f"{_UPSTREAM}/pull/18289",
        removal="Upstream serves it for gpt-oss, and loses no call there.",
        needs=_ENGINE,
    ),
    Hook(
        name="request-fields",
        target="unknown fields of a request",
        reason="Upstream refuses fields that agents send. With this hook off, an unknown field is refused here too.",
        link=f"{_UPSTREAM}/pull/14290",
        removal="The routes' hooks are not needed.",
    ),
    Hook(
        name="history",
        target="earlier reasoning in the prompt",
        reason="Upstream drops the reasoning of a tool loop's earlier steps. With this hook off, so do we.",
        link="https://github.com/openai/harmony/issues/62",
        removal="The routes' hooks are not needed.",
    ),
    Hook(
        name="other-models",
        target="other models' replies on chat and Responses",
        reason="Other models' calls can come back as text, with no sign in the log.",
        link=f"{_UPSTREAM}/issues/17917",
        removal="Upstream reports every such reply, streamed or not.",
    ),
    Hook(
        name="prometheus",
        target="GET /prometheus/metrics",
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
        target="one request at start-up",
        reason="/health and /v1/completions bypass Harmony, so neither can see a damaged call.",
        link=f"{_UPSTREAM}/issues/16377",
        removal="Upstream's own start-up check makes a tool call.",
    ),
    Hook(
        name="download",
        module="worker.download",
        target="llm_utils.download_hf_model",
        reason="Upstream downloads all three copies of the weights of gpt-oss, and loads one.",
        link="https://huggingface.co/openai/gpt-oss-120b/tree/main",
        removal="Upstream leaves out the folders `original` and `metal`.",
        needs=("llmapi.llm_utils:download_hf_model(model, revision)",),
    ),
    Hook(
        name="worker-entry",
        module="server.worker_entry",
        target="executor.proxy.worker_main, BaseWorker.setup_engine",
        reason="The engine runs in other processes, which a patch in the server never reaches.",
        link=f"{_UPSTREAM}/issues/16377",
        removal="No worker hook is needed.",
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
    Hook(
        name="per-request",
        module="worker.per_request",
        target="SpecWorkerBase._apply_force_accepted_tokens, SpecMetadata.populate_sampling_params_for_one_model",
        reason="One-model speculation cannot be turned off for one request. Applied only with --harmony-per-request.",
        link=f"{_UPSTREAM}/issues/16377",
        removal="Upstream lets a request turn one-model speculation off.",
    ),
)
