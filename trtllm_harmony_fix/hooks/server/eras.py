"""Where each thing that we use lives, in every era of TensorRT-LLM. The first place that has it wins."""

import functools
import importlib
from typing import Any

from ..patcher import DoesNotFit

# `module:name` is inside the package `tensorrt_llm`. A bare path starts at the OpenAIServer.
_CHAT = "app.state.openai_serving_chat"
PLACES = {
    "llm": ("generator", "llm", f"{_CHAT}.generator"),
    "uses_harmony": ("use_harmony", f"{_CHAT}.use_harmony"),
    "model": ("model", f"{_CHAT}.model"),
    "model_config": ("model_config", f"{_CHAT}.model_config"),
    "vocabulary_size": (f"{_CHAT}._logit_bias_vocab_size", "_logit_bias_vocab_size", "tokenizer.tokenizer.vocab_size"),
    "extract_metrics": (f"{_CHAT}._extract_metrics", "_extract_metrics"),
    "check_disaggregated": (f"{_CHAT}._validate_internal_disagg_request", "_validate_internal_disagg_request"),
    "scheduling_params": (f"{_CHAT}._get_scheduling_params",),
    "trusts_kv_hints": ("app.state.trust_kv_hints",),
    "has_several_front_ends": ("multi_frontend_serving",),
    "stores_responses": ("enable_store",),
    "clock": (f"{_CHAT}._adjusted_steady_clock.now", "serve.responses_utils:get_steady_clock_now_in_seconds"),
    "request_class": ("serve.openai_protocol:ChatCompletionRequest",),
    "to_engine_disaggregated": ("serve.openai_protocol:to_llm_disaggregated_params",),
    "from_engine_disaggregated": ("serve.openai_protocol:to_disaggregated_params",),
    "to_engine_conversation": ("serve.openai_protocol:to_llm_conversation_params",),
    "resolve_conversation": ("serve.conversation_id:resolve_request_conversation_id",),
    "scheduling_class": ("llmapi:SchedulingParams",),
    "trace_headers": ("llmapi.tracing:extract_trace_headers",),
    "postproc_params": ("executor.postproc_worker:PostprocParams",),
    "postproc_args": ("executor.postproc_worker:PostprocArgs",),
    "harmony_adapter": ("serve.harmony_adapter:get_harmony_adapter",),
}


class Upstream:
    """Each of PLACES is an attribute, which is None if this release has no such thing."""

    def __init__(self, server: object = None) -> None:
        self._server = server

    def __getattr__(self, name: str) -> Any:
        found = next((value for place in PLACES[name] if (value := self._at(place)) is not None), None)
        setattr(self, name, found)
        return found

    def require(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) is None:
                raise DoesNotFit(f"{' or '.join(PLACES[name])} is missing")

    def _at(self, place: str) -> Any:
        module, _, path = place.rpartition(":")
        try:
            start = importlib.import_module(f"tensorrt_llm.{module}") if module else self._server
            return functools.reduce(getattr, path.split("."), start)
        except (ModuleNotFoundError, AttributeError):
            return None
