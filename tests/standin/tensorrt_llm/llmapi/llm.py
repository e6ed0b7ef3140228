from types import SimpleNamespace

from tensorrt_llm.executor import proxy
from tensorrt_llm.executor.scripted import ScriptedExecutor

DEFAULTS = {
    "speculative_config": None,
    "num_postprocess_workers": 0,
    "tensor_parallel_size": 1,
    "stream_interval": 1,
    "max_num_tokens": 8192,
    "max_seq_len": None,
    "enable_chunked_prefill": False,
    "return_perf_metrics": False,
}


class BaseLLM:
    def __init__(self, model, **kwargs):
        self.args = SimpleNamespace(model=model, **DEFAULTS | kwargs)
        self._build_model()

    def _build_model(self):
        print("Loading weights", flush=True)
        self._workers = proxy.start_workers(self.args.tensor_parallel_size)
        self._executor = ScriptedExecutor(self.args)

    def shutdown(self):
        self._executor.shutdown()

    def generate_async(
        self,
        inputs,
        sampling_params=None,
        lora_request=None,
        streaming=False,
        disaggregated_params=None,
        _postproc_params=None,
        cache_salt=None,
    ):
        if len(inputs) > self.args.max_num_tokens and not self.args.enable_chunked_prefill:
            raise ValueError(f"a prompt of {len(inputs)} tokens is over max_num_tokens")
        asked = {
            "salt": cache_salt,
            "lora": lora_request and lora_request["lora_name"],
            "disaggregated": disaggregated_params and disaggregated_params.request_type,
        }
        return self._executor.submit(inputs, sampling_params, streaming, _postproc_params, **asked)


class LLM(BaseLLM):
    pass
