"""The executor loop. Draft acceptance, the Eagle3 sampler and the result objects are TensorRT-LLM's own."""

import asyncio
import datetime
import itertools
import os
import pickle
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch
from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest, LlmRequestState, convert_wordlist
from tensorrt_llm._torch.pyexecutor.sampler import TorchSampler
from tensorrt_llm._torch.pyexecutor.scheduler import ScheduledRequests
from tensorrt_llm._torch.speculative import eagle3, interface
from tensorrt_llm.executor.postproc_worker import PostprocWorker
from tensorrt_llm.executor.request import GenerationRequest
from tensorrt_llm.executor.result import GenerationResult
from tensorrt_llm.executor.utils import ErrorResponse, RequestError
from tensorrt_llm.llmapi import llm

from cpu_rig import model
from cpu_rig.bindings import FinishReason

END_OF_TEXT, RETURN, CALL = 199999, 200002, 200012
_TIMES = ("arrival_time", "first_scheduled_time", "first_token_time", "last_token_time")
_BLOCKS = ("num_total_allocated_blocks", "num_new_allocated_blocks", "num_reused_blocks", "num_missed_blocks")
_ZERO_METRICS = SimpleNamespace(
    first_iter=0,
    last_iter=0,
    timing_metrics=SimpleNamespace(kv_cache_size=0, **dict.fromkeys(_TIMES, datetime.timedelta())),
    kv_cache_metrics=SimpleNamespace(**dict.fromkeys(_BLOCKS, 0)),
    speculative_decoding=SimpleNamespace(total_draft_tokens=0),
)


class Tokenizer:
    eos_token_id, pad_token_id = RETURN, END_OF_TEXT
    tokenizer, name_or_path = SimpleNamespace(vocab_size=199998), "rig"

    def get_chat_template(self, *_, **__):
        return "unused"

    def apply_chat_template(self, conversation, **_):
        """For models other than gpt-oss."""
        return " ".join(str(message["content"]) for message in conversation)

    def encode(self, text, **_):
        return model.ENCODING.encode(text, allowed_special="all")

    def decode(self, ids, **_):
        return model.ENCODING.decode(ids)


class CudaIsCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)


def decode_steps(request, tokens, draft_len, accepted):
    """Yield (new tokens, finish reason) per step; the draft head gets next(accepted) tokens of each step right."""
    params = request.sampling_params
    state = LlmRequest(
        request_id=request.id,
        max_new_tokens=params.max_tokens or 131072,
        input_tokens=request.prompt_token_ids,
        is_streaming=request.streaming,
        end_id=params.end_id,
        seq_slot=0,
        stop_words_list=convert_wordlist(params._get_stop_words()),
    )
    limits = {"max_seq_len": 1 << 20, "max_num_sequences": 1, "max_beam_width": 1}
    with CudaIsCpu():
        sampler = eagle3.Eagle3OneModelSampler(
            TorchSampler.Args(max_draft_len=draft_len, max_total_draft_tokens=draft_len, **limits)
        )
        worker = eagle3.Eagle3OneModelWorker(SimpleNamespace(max_draft_len=draft_len), None)
    tokens, sent = tokens + [RETURN] * (draft_len + 2), 0
    while state.state != LlmRequestState.GENERATION_COMPLETE:
        prefill = sent == 0
        target = tokens[sent : sent + (1 if prefill else draft_len + 1)]
        right = 0 if prefill else next(accepted)
        draft = [token if i < right else token + 1 for i, token in enumerate(target[:-1])]
        batch = ScheduledRequests()
        (batch.context_requests if prefill else batch.generation_requests).append(state)
        with CudaIsCpu():
            chosen, counts = worker.sample_and_accept_draft_tokens(
                torch.tensor(target, dtype=torch.float32).unsqueeze(1),
                SimpleNamespace(num_seqs=1, num_contexts=int(prefill)),
                SimpleNamespace(
                    draft_tokens=torch.tensor(draft, dtype=torch.int),
                    allow_advanced_sampling=False,
                    request_ids=[request.id],
                ),
            )
            outputs = {"new_tokens": chosen, "new_tokens_lens": counts, "next_new_tokens": chosen}
            sample = sampler.sample_async(batch, outputs | {"next_draft_tokens": chosen[:, :draft_len]}, [])
        state.state = LlmRequestState.GENERATION_IN_PROGRESS
        sampler.update_requests(sample)
        new = state.tokens[state.prompt_len + sent :]
        sent += len(new)
        yield new, state.finish_reason


def _response(request_id, tokens, reason):
    unused = "context_phase_params avg_decoded_tokens_per_iter cum_log_probs log_probs generation_logits context_logits"
    result = SimpleNamespace(
        is_final=reason != FinishReason.NOT_FINISHED,
        output_token_ids=[tokens],
        finish_reasons=[reason],
        sequence_index=0,
        decoding_iter=0,
        request_perf_metrics=_ZERO_METRICS,
        **dict.fromkeys(unused.split()),
    )
    return SimpleNamespace(client_id=request_id, has_error=lambda: False, result=result)


class ScriptedExecutor:
    """Stands where GenerationExecutor does."""

    def __init__(self, args):
        self.speculation, self.postprocess = args.speculative_config, args.num_postprocess_workers > 0
        self.ids, self.aborted, self.tasks = itertools.count(1), set(), set()

    def is_shutdown(self):
        return False

    def shutdown(self):
        pass

    def abort_request(self, request_id):
        self.aborted.add(request_id)

    def generate_async(self, prompt_token_ids, sampling_params, streaming=False, postproc_params=None, **more):
        request = GenerationRequest(
            prompt_token_ids, sampling_params, streaming=streaming, postproc_params=postproc_params
        ).set_id(next(self.ids))
        result = GenerationResult(request, self._raise_request_error, executor=self)
        asked = {
            "salt": more.get("cache_salt_id"),
            "lora": getattr(more.get("lora_request"), "lora_name", None),
            "grammar": getattr(sampling_params.guided_decoding, "structural_tag", None),
            "seed": sampling_params.seed,
            "streaming": streaming,
        }
        run = self._run(request, result, asked, *pickle.loads(pickle.dumps((sampling_params, postproc_params))))
        if result.aqueue is None:
            asyncio.run(run)
        else:
            self.tasks.add(task := asyncio.ensure_future(run))
            task.add_done_callback(self._finished)
        return result

    def _raise_request_error(self, error=None):
        if error:
            raise RequestError(error)

    def _finished(self, task):
        """A crash in the executor ends the process, as it does on a GPU, instead of leaving the client waiting."""
        self.tasks.discard(task)
        if not task.cancelled() and task.exception():
            traceback.print_exception(task.exception())
            os._exit(70)

    async def _run(self, request, result, asked, sampling_params, postproc_params):
        script, prefix, tokens = model.plan(request.prompt_token_ids)
        accepted = script.get("accepted", [5, 2, 4]) if self.speculation else [0]
        draft_len = self.speculation.max_draft_len if self.speculation else 1
        worker = PostprocWorker.__new__(PostprocWorker)  # in this process, without its ZeroMQ pipes
        worker._records, worker._record_creator = {}, PostprocWorker.default_record_creator
        worker._tokenizer = Tokenizer()
        unsent, generated = [], 0
        for steps, (new, reason) in enumerate(decode_steps(request, tokens, draft_len, itertools.cycle(accepted)), 1):
            if steps == script.get("error_at_step"):
                return (result.aqueue or result.queue).put(ErrorResponse(request.id, "out of KV cache", request.id))
            unsent, generated = unsent + new, generated + len(new)
            if request.id in self.aborted and reason == FinishReason.NOT_FINISHED:
                reason = FinishReason.CANCELLED
            final = reason != FinishReason.NOT_FINISHED
            if final:
                ended = {"prefix": prefix, "generated": generated, "steps": steps, "finish": reason.name}
                model.log(script, request.prompt_token_ids, **ended, **asked)
            if final or request.streaming:
                response, unsent = _response(request.id, unsent, reason), []
                if self.postprocess:
                    given = PostprocWorker.Input(response, sampling_params, postproc_params, request.streaming)
                    output = pickle.loads(pickle.dumps((await worker._handle_input(given))[0]))
                    response = PostprocWorker.Output(request.id, output, final)
                (result.aqueue or result.queue).put(response)
            if final:
                return
            await asyncio.sleep(script.get("step_seconds", 0.001))


def _build_model(self):
    self._tokenizer, self._hf_model_dir = Tokenizer(), Path(self.args.model)
    self._generation_config = SimpleNamespace(eos_token_id=[RETURN, END_OF_TEXT, CALL])
    self.input_processor = lambda inputs, _: (model.encode(inputs["prompt"]), None)
    self._executor = ScriptedExecutor(self.args)


def install() -> None:
    llm._TorchLLM._build_model = _build_model
    # A row of "logits" here is just the chosen token's id.
    interface.cute_argmax = lambda rows: torch.cat([torch.zeros_like(rows), rows], dim=-1)
