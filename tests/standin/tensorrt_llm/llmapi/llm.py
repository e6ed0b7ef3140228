import hashlib
from types import SimpleNamespace

from tensorrt_llm import ERA, IS_LATE
from tensorrt_llm.executor import admission, proxy
from tensorrt_llm.executor.scripted import ScriptedExecutor
from tensorrt_llm.executor.utils import RequestError
from tensorrt_llm.llmapi import ConversationParams, DisaggregatedParams, SchedulingParams
from tensorrt_llm.llmapi.llm_args import TorchLlmArgs

from cpu_rig import journal

DEFAULTS = {
    "speculative_config": None,
    "num_postprocess_workers": 0,
    "tensor_parallel_size": 1,
    "stream_interval": 1,
    "max_num_tokens": 8192,
    "max_seq_len": None,
    "enable_chunked_prefill": False,
    "return_perf_metrics": False,
    "backend": "pytorch",
    "gather_generation_logits": False,
    "cache_transceiver_config": None,
    "guided_decoding_backend": None,
    "lora_config": None,
    "disable_overlap_scheduler": False,
}
KV_CACHE_DEFAULTS = {"enable_block_reuse": True, "max_tokens": None}
CONVERTED = {
    "conversation_params": ConversationParams,
    "disaggregated_params": DisaggregatedParams,
    "scheduling_params": SchedulingParams,
}

if not IS_LATE:  # later, the engine gets the salt itself

    def get_cache_salt_id(cache_salt):
        return int.from_bytes(hashlib.blake2b(cache_salt.encode(), digest_size=8).digest(), "little")


class BaseLLM:
    def __init__(self, model, **kwargs):
        TorchLlmArgs(**kwargs)
        self.args = SimpleNamespace(model=model, **DEFAULTS | kwargs)
        self.args.kv_cache_config = SimpleNamespace(**KV_CACHE_DEFAULTS | (kwargs.get("kv_cache_config") or {}))
        self.args.speculative_config = self.args.speculative_config and _speculation(self.args.speculative_config)
        self.tokenizer = SimpleNamespace(tokenizer=SimpleNamespace(vocab_size=199998))
        self._build_model()

    def _build_model(self):
        print("Loading weights", flush=True)
        self._executor = ScriptedExecutor(self.args)
        self._workers = proxy.start_workers(self.args, self._executor)

    def _check_health(self):
        return True  # as upstream's, it does not see the end of the engine's loop

    def shutdown(self):
        self._executor.shutdown()

    def generate_async(
        self,
        inputs,
        sampling_params=None,
        lora_request=None,
        streaming=False,
        disaggregated_params=None,
        trace_headers=None,
        _postproc_params=None,
        scheduling_params=None,
        cache_salt=None,
    ):
        return self._submit(**_without_self(locals()))

    if IS_LATE:

        def generate_async(
            self,
            inputs,
            sampling_params=None,
            lora_request=None,
            streaming=False,
            disaggregated_params=None,
            trace_headers=None,
            _postproc_params=None,
            scheduling_params=None,
            cache_salt=None,
            conversation_params=None,
            priority=0.5,
            kv_hints=None,
        ):
            return self._submit(**_without_self(locals()))

    def _submit(self, inputs, sampling_params, streaming, _postproc_params, cache_salt, **more):
        prompt = inputs["prompt_token_ids"] if isinstance(inputs, dict) else inputs
        for name, kind in CONVERTED.items():
            if not isinstance(more.get(name), kind | None):
                raise TypeError(f"{name} must be the LLM API's {kind.__name__}")
        if len(prompt) > (most := self.args.max_num_tokens) and not self.args.enable_chunked_prefill:
            raise RequestError(f"The sum of prompt length ({len(prompt)}.0) should not exceed max_num_tokens ({most})")
        one_model = admission.is_one_model(self.args)
        if ERA == "D" and one_model and (problem := admission.unsupported_option(sampling_params)):
            raise ValueError(problem)
        salt = cache_salt if IS_LATE or cache_salt is None else get_cache_salt_id(cache_salt)
        asked = journal.asked(sampling_params, streaming, salt=salt, **more)
        has_grammar = sampling_params.guided_decoding is not None and bool(self.args.guided_decoding_backend)
        applied = [name for name in admission.applied_fields(self.args) if name != "min_tokens" or asked[name]]
        asked["applied"] = [*applied, *["grammar"] * has_grammar]
        if IS_LATE:
            asked |= {
                "priority": more["priority"],
                "kv_hints": more["kv_hints"],
                "conversation_id": getattr(more["conversation_params"], "conversation_id", None),
                "agent_hierarchy": getattr(more["scheduling_params"], "agent_hierarchy", None),
            }
        return self._executor.submit(prompt, sampling_params, streaming, _postproc_params, asked)


class LLM(BaseLLM):
    pass


def _without_self(arguments):
    return {name: value for name, value in arguments.items() if name != "self"}


def _speculation(options):
    kind = options["decoding_type"]
    one_model = kind == "MTP" or (kind.startswith("Eagle") and options.get("eagle3_one_model", True))
    return SimpleNamespace(**options, spec_dec_mode=SimpleNamespace(use_one_engine=lambda: one_model))
