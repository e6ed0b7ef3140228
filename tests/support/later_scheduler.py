"""An imitation of the scheduler of 1.3.0rc12 and rc13, which charges a new prompt only for what it expects to compute.

Run as a program, it is the launcher with that scheduler in each worker. There it expects all but the last block of a
prompt to be cached, whatever the cache holds.
"""

BLOCK = 32


def schedule(requests, budget, is_chunked, expected_reuse):
    """The prompts and the running requests of one step. It sets the prompts' chunk sizes."""
    running = [request for request in requests if request.state.name == "GENERATION_IN_PROGRESS"]
    room, prompts = budget - sum(1 + request.num_draft_tokens for request in running), []
    for request in (request for request in requests if request.state.name == "CONTEXT_INIT"):
        size = request.context_remaining_length
        charge = size - (expected_reuse(request) if request.is_first_context_chunk else 0)
        if charge > room:
            size = charge = room - room % BLOCK if is_chunked else 0
        if size <= 0:
            break
        request.context_chunk_size, room = size, room - charge
        prompts.append(request)
    return sorted(prompts, key=lambda request: request.is_last_context_chunk), running


def _schedule_hopefully(self, requests, _in_flight):
    def all_but_a_block(request):
        return 0 if request.is_dummy else max(request.prompt_len - BLOCK, 0)

    return schedule(requests, self.max_num_tokens, bool(self.ctx_chunk_config), all_but_a_block)


if __name__ == "__worker__":
    from tensorrt_llm._torch.pyexecutor.scheduler import PyMicroBatchScheduler

    PyMicroBatchScheduler.schedule = _schedule_hopefully
elif __name__ == "__main__":
    from trtllm_harmony_fix.cli.serve import main

    main()
