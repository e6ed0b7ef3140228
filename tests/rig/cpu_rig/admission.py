"""The worker's limits and its checks of a new request, made by TensorRT-LLM's own methods on a bare object."""

import copy
from types import SimpleNamespace

from tensorrt_llm._torch.models.modeling_utils import DecoderModelForCausalLM
from tensorrt_llm._torch.pyexecutor.config_utils import load_pretrained_config
from tensorrt_llm._torch.pyexecutor.model_engine import PyTorchModelEngine
from tensorrt_llm._torch.speculative.utils import get_num_extra_kv_tokens
from tensorrt_llm.executor.base_worker import BaseWorker
from tensorrt_llm.executor.utils import RequestError

from cpu_rig.engine import Death, Refusal


class Admission:
    """Stands for `self` in BaseWorker's `setup_engine` and `_enqueue_request`."""

    _lora_manager, _is_pytorch_backend = None, True

    def __init__(self, args, engine):
        self.engine = engine
        engine.enqueue_request = lambda admitted: admitted
        engine.kv_cache_transceiver = getattr(args.cache_transceiver_config, "backend", None)
        self.llm_args, self.model_limit = args, _model_limit(args)
        padded = self.model_limit + _padding(args)
        self.max_seq_len = min(padded, args.kv_cache_config.max_tokens or padded)

    def admit(self, request):
        request = copy.copy(request)
        request.prompt_token_ids = range(len(request.prompt_token_ids))  # the worker's deep copy of a list is slow
        try:
            return BaseWorker._enqueue_request(self, request)
        except RequestError as error:
            raise Refusal(str(error)) from error
        except (AssertionError, ValueError) as error:  # the worker's own loop catches only a RequestError
            raise Death(str(error)) from error


def _model_limit(args) -> int:
    loaded = SimpleNamespace(config=load_pretrained_config(str(args.model)))
    loaded.infer_max_seq_len = lambda: DecoderModelForCausalLM.infer_max_seq_len(loaded)
    engine = SimpleNamespace(model=loaded, max_seq_len=args.max_seq_len)
    PyTorchModelEngine._init_max_seq_len(engine)
    return engine.max_seq_len


def _padding(args) -> int:
    """The worker admits a few tokens more than the sampler lets a request reach, for drafts and for overlap."""
    speculation = args.speculative_config
    drafts = speculation.max_total_draft_tokens if speculation else 0
    return drafts + get_num_extra_kv_tokens(speculation) + (0 if args.disable_overlap_scheduler else 1 + drafts)
