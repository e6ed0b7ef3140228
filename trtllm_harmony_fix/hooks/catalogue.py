"""Every hook, described once. Status output and docs/hooks.md come from here. Importing this loads nothing heavy."""

from dataclasses import dataclass

_UPSTREAM = "https://github.com/NVIDIA/TensorRT-LLM"


@dataclass(frozen=True)
class Hook:
    name: str
    module: str  # under `hooks`; its `install(patcher)` applies the hook
    target: str
    reason: str
    link: str
    removal: str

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
        name="stream-adapter",
        module="server.stream_adapter",
        target="HarmonyStreamState.process_token_batch",
        reason="For code that calls the adapter itself: one bad token drops the whole batch.",
        link=f"{_UPSTREAM}/issues/10612",
        removal="Upstream's stream parser recovers from a damaged header.",
    ),
    Hook(
        name="output-adapter",
        module="server.output_adapter",
        target="HarmonyAdapter.harmony_output_to_openai",
        reason="For code that calls the adapter itself: a damaged call is dropped, or returned as raw markup.",
        link=f"{_UPSTREAM}/issues/16377",
        removal="Upstream's parser recovers from a damaged header.",
    ),
)
