"""Plays the rig's scripted model, in steps of the sizes that its script accepts."""

import asyncio
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from tensorrt_llm.executor import postproc_worker
from tensorrt_llm.executor.result import RETURN, RequestOutput

from cpu_rig import model

REASONS = {"stop": "STOP_WORDS", "length": "LENGTH", "cancelled": "CANCELLED"}


class ScriptedExecutor:
    def __init__(self, args):
        self.args, self.ids, self.tasks = args, itertools.count(1), set()
        if args.num_postprocess_workers:
            self.worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def shutdown(self):
        if self.args.num_postprocess_workers:
            self.worker.shutdown()

    def submit(self, prompt, params, streaming, postproc_params, **asked):
        result = RequestOutput(next(self.ids), params, prompt)
        self.tasks.add(task := asyncio.ensure_future(self._run(result, params, streaming, postproc_params, asked)))
        task.add_done_callback(self.tasks.discard)
        return result

    async def _run(self, result, params, streaming, postproc_params, asked):
        script, prefix, tokens = model.plan(result.prompt_token_ids)
        accepted = itertools.cycle(script.get("accepted", [5, 2, 4]) if self.args.speculative_config else [0])
        remaining, generated, unsent, finish = itertools.chain(tokens, itertools.repeat(RETURN)), 0, [], None
        for step in itertools.count(1):
            if step == script.get("error_at_step"):
                return result.queue.put_nowait(("error", "out of KV cache"))
            for token in itertools.islice(remaining, 1 if step == 1 else next(accepted) + 1):
                unsent, generated = [*unsent, token], generated + 1
                if finish := _finish(token, generated, params):
                    break
            finish = finish or ("cancelled" if result.aborted else None)
            if finish:
                grammar = params.guided_decoding and params.guided_decoding.structural_tag
                ended = {"prefix": prefix, "generated": generated, "steps": step, "finish": REASONS[finish]}
                asked |= {"grammar": grammar, "seed": params.seed, "streaming": streaming}
                model.log(script, result.prompt_token_ids, **ended, **asked)
            if finish or (streaming and (step == 1 or not step % self.args.stream_interval)):
                response, unsent = ("tokens", unsent, finish), []
                if postproc_params:
                    job = self.worker.submit(postproc_worker.handle, result.id, params, postproc_params, *response[1:])
                    response = ("processed", await asyncio.wrap_future(job), finish is not None)
                result.queue.put_nowait(response)
            if finish:
                return None
            await asyncio.sleep(script.get("step_seconds", 0))


def _finish(token, generated, params):
    if token in (params.stop_token_ids or ()) and not params.ignore_eos:
        return "stop"
    return "length" if generated >= (params.max_tokens or 100_000) else None
