"""Plays the rig's scripted model, in steps of the sizes that its script accepts."""

import asyncio
import functools
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from tensorrt_llm._torch.speculative.interface import step_size
from tensorrt_llm.executor import admission, postproc_worker
from tensorrt_llm.executor.engine import Crash, Death, Engine, Failure, Refusal
from tensorrt_llm.executor.result import RETURN, RequestOutput

from cpu_rig import model

REASONS = {"STOP_WORDS": "stop", "LENGTH": "length", "CANCELLED": "cancelled", None: None}


class ScriptedExecutor:
    def __init__(self, args):
        self.args, self.ids, self.tasks = args, itertools.count(1), set()
        self._max_seq_len = admission.model_limit(args)
        self.padded_limit = admission.padded_limit(args)
        self.engine = Engine.for_settings(args)
        if args.num_postprocess_workers:
            self.worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def shutdown(self):
        if self.args.num_postprocess_workers:
            self.worker.shutdown()

    def submit(self, prompt, params, streaming, postproc_params, asked):
        result = RequestOutput(next(self.ids), params, prompt)
        self.tasks.add(task := asyncio.ensure_future(self._run(result, params, streaming, postproc_params, asked)))
        task.add_done_callback(self.tasks.discard)
        return result

    async def _run(self, result, params, streaming, postproc_params, asked):
        prompt, unsent = result.prompt_token_ids, []
        admit = functools.partial(
            admission.admit, self.args, self._max_seq_len, len(prompt), params, asked["disaggregated"]
        )
        decode = functools.partial(self._decode, params, asked["salt"])
        try:
            async for step in self.engine.play(prompt, asked, admit, decode, lambda: result.aborted):
                unsent += step.tokens
                if step.finish or (streaming and (step.number == 1 or not step.number % self.args.stream_interval)):
                    response, unsent = ("tokens", unsent, REASONS[step.finish], step.cached_tokens, step.number), []
                    if self.args.num_postprocess_workers:
                        job = functools.partial(postproc_worker.handle, result.id, params, postproc_params)
                        processed = await asyncio.wrap_future(self.worker.submit(job, *response[1:]))
                        response = ("processed", processed, bool(step.finish))
                    result.queue.put_nowait(response)
        except Failure as failure:
            result.queue.put_nowait(("refusal" if isinstance(failure, Refusal) else "error", str(failure)))

    def _decode(self, params, salt, admitted, tokens, accepted):
        if params.logprobs is not None and admission.is_one_model(self.args):
            raise Crash("return_log_probs not implemented for MTPSampler")
        if params.return_context_logits and admission.is_one_model(self.args):
            raise Crash("return_context_logits not implemented for MTPSampler")
        is_biased = params.embedding_bias is not None and not admission.is_one_model(self.args)
        if is_biased and len(params.embedding_bias) != model.VOCABULARY_SIZE:
            raise Death("the bias is not as long as the logits")
        stops = set() if params.ignore_eos else {RETURN, *(params.stop_token_ids or ())}
        new, size = [], 1
        for count, token in enumerate(itertools.chain(tokens, itertools.repeat(RETURN)), 1):
            new.append(token)
            finish = "STOP_WORDS" if token in stops else "LENGTH" if count >= admitted.max_tokens else None
            if finish or len(new) == size:
                yield new, finish
                new, size = [], step_size(next(accepted), salt)
