"""The executor loop. Draft acceptance, the one-model sampler and the result objects are TensorRT-LLM's own."""

import asyncio
import functools
import itertools
import os
import pickle
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch
from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest, LlmRequestState, convert_wordlist
from tensorrt_llm._torch.pyexecutor.model_loader import ModelLoader
from tensorrt_llm._torch.pyexecutor.sampler import TorchSampler
from tensorrt_llm._torch.pyexecutor.scheduler import ScheduledRequests
from tensorrt_llm._torch.speculative import eagle3, interface, mtp
from tensorrt_llm.executor.base_worker import BaseWorker, _get_metrics_dict
from tensorrt_llm.executor.postproc_worker import PostprocWorker
from tensorrt_llm.executor.request import GenerationRequest
from tensorrt_llm.executor.result import GenerationResult, ResponseWrapper
from tensorrt_llm.executor.utils import ErrorResponse, RequestError
from tensorrt_llm.llmapi import llm

from cpu_rig import journal, model, weights
from cpu_rig.admission import Admission
from cpu_rig.bindings import FinishReason, steady_clock_now
from cpu_rig.engine import Crash, Death, Engine, Failure

END_OF_TEXT, RETURN, CALL = 199999, 200002, 200012
_BLOCKS = ("num_total_allocated_blocks", "num_new_allocated_blocks", "num_reused_blocks", "num_missed_blocks")


class Tokenizer:
    eos_token_id, pad_token_id = RETURN, END_OF_TEXT
    tokenizer, name_or_path = SimpleNamespace(vocab_size=199998), "rig"

    def get_chat_template(self, *_, **__):
        return "unused"

    def apply_chat_template(self, conversation, tokenize=False, **_):
        """For models other than gpt-oss."""
        text = " ".join(str(message["content"]) for message in conversation)
        return self.encode(text) if tokenize else text

    def encode(self, text, **_):
        return model.ENCODING.encode(text, allowed_special="all")

    def decode(self, ids, **_):
        return model.ENCODING.decode(ids)


class CudaIsCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)


def accept(speculation, state, target, draft):
    """One request's step in the model engine: its metadata is filled in, and then the drafts are judged."""
    draft_len, is_prefill = speculation.max_draft_len if speculation else 1, not draft
    metadata = interface.SpecMetadata(max_num_requests=1, max_draft_len=draft_len, max_total_draft_tokens=draft_len)
    metadata.draft_tokens, metadata.request_ids = torch.tensor(draft, dtype=torch.int), [state.py_request_id]
    metadata.populate_sampling_params_for_one_model([state])
    logits = torch.tensor(target, dtype=torch.float32).unsqueeze(1)
    attention = SimpleNamespace(num_seqs=1, num_contexts=int(is_prefill))
    if speculation and speculation.spec_dec_mode.is_mtp_one_model():
        return mtp.MTPWorker(speculation).sample_and_accept_draft_tokens(None, logits, metadata, attention)
    worker = eagle3.Eagle3OneModelWorker(SimpleNamespace(max_draft_len=draft_len), None)
    return worker.sample_and_accept_draft_tokens(logits, attention, metadata)


def _applied_fields(args):
    """By a reading of 1.3.0rc3, whose samplers know no seed, penalty or min_p."""
    speculation = args.speculative_config
    is_greedy = speculation and speculation.spec_dec_mode.use_one_engine() and not speculation.allow_advanced_sampling
    return () if is_greedy else ("temperature", "top_p", "top_k")


def _apply_bias(bias):
    """Nothing in the executor loop catches an error of this step."""
    logits, request = torch.zeros(1, model.VOCABULARY_SIZE), SimpleNamespace(_py_embedding_bias_1d=bias)
    try:
        with CudaIsCpu():
            TorchSampler._apply_embedding_bias(logits, [request], torch.tensor([1]))
    except Exception as error:
        raise Death(str(error)) from error


def decode_steps(request, admission, admitted, tokens, accepted):
    """Yield (new tokens, finish reason) per step; the draft head gets next(accepted) tokens of each step right."""
    params, speculation = request.sampling_params, admission.llm_args.speculative_config
    draft_len = speculation.max_draft_len if speculation else 1
    one_model = bool(speculation) and speculation.spec_dec_mode.use_one_engine()
    if params.embedding_bias is not None and not one_model:
        _apply_bias(params.embedding_bias)
    state = LlmRequest(
        request_id=request.id,
        max_new_tokens=admitted.max_tokens,
        return_log_probs=one_model and admitted.output_config.return_log_probs,  # other samplers can give them
        return_context_logits=one_model and admitted.output_config.return_context_logits,
        input_tokens=request.prompt_token_ids,
        is_streaming=request.streaming,
        end_id=params.end_id,
        seq_slot=0,
        cache_salt_id=admitted.cache_salt_id,
        stop_words_list=convert_wordlist(params._get_stop_words()),
    )
    limits = {"max_seq_len": admission.model_limit, "max_num_sequences": 1, "max_beam_width": 1}
    with CudaIsCpu():
        sampler = eagle3.Eagle3OneModelSampler(
            TorchSampler.Args(max_draft_len=draft_len, max_total_draft_tokens=draft_len, **limits)
        )
    tokens, sent = tokens + [RETURN] * (draft_len + 2), 0
    while state.state != LlmRequestState.GENERATION_COMPLETE:
        prefill = sent == 0
        target = tokens[sent : sent + (1 if prefill else draft_len + 1)]
        right = 0 if prefill else next(accepted)
        draft = [token if i < right else token + 1 for i, token in enumerate(target[:-1])]
        batch = ScheduledRequests()
        (batch.context_requests if prefill else batch.generation_requests).append(state)
        with CudaIsCpu():
            chosen, counts = accept(speculation, state, target, draft)
            outputs = {"new_tokens": chosen, "new_tokens_lens": counts, "next_new_tokens": chosen}
            sample = sampler.sample_async(batch, outputs | {"next_draft_tokens": chosen[:, :draft_len]}, [])
        state.state = LlmRequestState.GENERATION_IN_PROGRESS
        try:
            sampler.update_requests(sample)
        except Exception as error:
            traceback.print_exc()
            raise Crash(str(error)) from error
        new = state.tokens[state.prompt_len + sent :]
        sent += len(new)
        yield new, None if state.finish_reason == FinishReason.NOT_FINISHED else state.finish_reason.name


def _perf_metrics(arrival, first_token):
    never = arrival * 0
    timing = SimpleNamespace(
        arrival_time=arrival,
        first_scheduled_time=arrival,
        first_token_time=first_token,
        last_token_time=steady_clock_now(),
        kv_cache_transfer_start=never,
        kv_cache_transfer_end=never,
        kv_cache_size=0,
    )
    return SimpleNamespace(
        first_iter=0,
        last_iter=0,
        timing_metrics=timing,
        kv_cache_metrics=SimpleNamespace(**dict.fromkeys(_BLOCKS, 0)),
        speculative_decoding=SimpleNamespace(total_draft_tokens=0),
    )


def _response(request_id, tokens, step, perf_metrics):
    unused = "context_phase_params avg_decoded_tokens_per_iter cum_log_probs log_probs generation_logits context_logits"
    result = SimpleNamespace(
        is_final=bool(step.finish),
        output_token_ids=[tokens],
        finish_reasons=[FinishReason[step.finish or "NOT_FINISHED"]],
        sequence_index=0,
        decoding_iter=step.number,
        cached_tokens=step.cached_tokens,
        request_perf_metrics=perf_metrics,
        **dict.fromkeys(unused.split()),
    )
    response = SimpleNamespace(client_id=request_id, has_error=lambda: False, result=result)
    return ResponseWrapper(response, None, _get_metrics_dict(response)) if perf_metrics else response


class ScriptedExecutor:
    """Stands where GenerationExecutor does."""

    def __init__(self, args):
        self.engine = Engine.for_settings(args, pause=0.001)
        self.admission, self.postprocess = Admission(args, self.engine), args.num_postprocess_workers > 0
        self.ids, self.aborted, self.tasks = itertools.count(1), set(), set()

    def is_shutdown(self):
        return False

    def shutdown(self):
        pass

    def abort_request(self, request_id):
        self.aborted.add(request_id)

    def generate_async(self, prompt_token_ids, sampling_params, streaming=False, postproc_params=None, **more):
        request = GenerationRequest(
            prompt_token_ids,
            sampling_params,
            streaming=streaming,
            postproc_params=postproc_params,
            cache_salt_id=more.get("cache_salt_id"),
            disaggregated_params=more.get("disaggregated_params"),
        ).set_id(next(self.ids))
        result = GenerationResult(request, self._raise_request_error, executor=self)
        asked = journal.asked(sampling_params, streaming, salt=more.get("cache_salt_id"), **more)
        asked |= journal.applied(self.admission.llm_args, sampling_params, _applied_fields(self.admission.llm_args))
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
        worker = PostprocWorker.__new__(PostprocWorker)  # in this process, without its ZeroMQ pipes
        worker._records, worker._record_creator = {}, PostprocWorker.default_record_creator
        worker._tokenizer = Tokenizer()
        queue, unsent, arrival, first_token = result.aqueue or result.queue, [], steady_clock_now(), None
        admit = functools.partial(self.admission.admit, request)
        decode = functools.partial(decode_steps, request, self.admission)
        steps = self.engine.play(request.prompt_token_ids, asked, admit, decode, lambda: request.id in self.aborted)
        try:
            async for step in steps:
                unsent += step.tokens
                first_token = first_token or steady_clock_now()
                if not (step.finish or request.streaming):
                    continue
                metrics = _perf_metrics(arrival, first_token) if sampling_params.return_perf_metrics else None
                response, unsent = _response(request.id, unsent, step, metrics), []
                if self.postprocess:
                    given = PostprocWorker.Input(response, sampling_params, postproc_params, request.streaming)
                    output, measured, *_ = pickle.loads(pickle.dumps(await worker._handle_input(given)))
                    response = PostprocWorker.Output(
                        request.id, output, bool(step.finish), metrics=measured, request_perf_metrics=metrics
                    )
                queue.put(response)
        except Failure as failure:
            queue.put(ErrorResponse(request.id, str(failure), request.id))


def _build_model(self):
    self._tokenizer, self._hf_model_dir = Tokenizer(), Path(self.args.model)
    self._generation_config = SimpleNamespace(eos_token_id=[RETURN, END_OF_TEXT, CALL])
    self.input_processor = lambda inputs, _: (model.encode(inputs["prompt"]), None)
    self._executor = ScriptedExecutor(self.args)
    BaseWorker.setup_engine(self._executor.admission)


def _load(self, checkpoint_dir, checkpoint_loader):
    weights.read(checkpoint_dir, getattr(self.spec_config, "speculative_model", None))


def _setup_engine(self):
    ModelLoader.load(SimpleNamespace(spec_config=self.llm_args.speculative_config), str(self.llm_args.model), None)
    accept(None, LlmRequest(request_id=0, max_new_tokens=1, input_tokens=[0]), target=[0], draft=[])


def install() -> None:
    llm._TorchLLM._build_model, BaseWorker.setup_engine = _build_model, _setup_engine
    ModelLoader.load = _load
    # A row of "logits" here is just the chosen token's id.
    interface.cute_argmax = lambda rows: torch.cat([torch.zeros_like(rows), rows], dim=-1)
