"""Steps TensorRT-LLM's own executor and Python scheduler through a chunked prefill, with no model."""

from collections import deque
from types import SimpleNamespace

from tensorrt_llm._torch.pyexecutor import scheduler
from tensorrt_llm._torch.pyexecutor.py_executor import PyExecutor
from tensorrt_llm.bindings import LlmRequestState as State

MAX_NUM_TOKENS, BLOCK = 8192, 32


class Request(SimpleNamespace):
    """What the scheduler and the executor read of the C++ request."""

    def __init__(self, number, prompt, state=State.CONTEXT_INIT):
        super().__init__(request_id=number, py_request_id=number, prompt=prompt, state=state, is_child=False)
        self.draft_tokens, self.context_current_position, self.py_decoding_iter = [], 0, 0

    state_value = property(lambda self: self.state.value)
    num_draft_tokens = property(lambda self: len(self.draft_tokens))
    has_draft_tokens = property(lambda self: bool(self.draft_tokens))
    context_remaining_length = property(lambda self: self.prompt - self.context_current_position)
    is_last_context_chunk = property(lambda self: self.context_chunk_size == self.context_remaining_length)

    def get_beam_width_by_iter(self, for_next_iteration):
        return 1

    def finish_by_reason(self, reason):
        self.state = State.GENERATION_COMPLETE


def _executor(requests, drafts=0):
    def schedule_request(active, in_flight):
        contexts, running = batcher.schedule(active, in_flight)
        return scheduler.SchedulerOutput(contexts, running, [], [], len(active))

    chunking = scheduler.ContextChunkingConfig(scheduler.ChunkingPolicy.FIRST_COME_FIRST_SERVED, BLOCK)
    batcher, executor = scheduler.PyMicroBatchScheduler(64, MAX_NUM_TOKENS, chunking), object.__new__(PyExecutor)
    vars(executor).update(
        scheduler=SimpleNamespace(schedule_request=schedule_request),
        active_requests=requests,
        max_total_draft_tokens=drafts,
        waiting_queue=deque(),
        inflight_req_ids=set(),
        drafter=None,
        kv_cache_transceiver=None,
        enable_attention_dp=False,
        enable_batch_waiting=False,
    )
    return executor


def tokens_in_a_step(running, drafts):
    """Beside a long prompt. With the overlap scheduler, the model gives each running request its drafts."""
    just_read = [Request(number, 10, State.GENERATION_IN_PROGRESS) for number in range(running)]
    batch, *_ = _executor([*just_read, Request(running, 50_000)], drafts)._schedule()
    return len(batch.generation_requests) * (1 + drafts) + sum(r.context_chunk_size for r in batch.context_requests)


def read_when_cancelled(*prompts):
    """How much of each prompt has been computed at its end, if all are cancelled during the first step."""
    executor = _executor(requests := [Request(number, prompt) for number, prompt in enumerate(prompts)])
    executor.canceled_req_ids = [request.request_id for request in requests]
    while executor.canceled_req_ids:
        for request in executor._schedule()[0].context_requests:
            request.context_current_position += request.context_chunk_size
            request.state = State.CONTEXT_INIT if request.context_remaining_length else State.GENERATION_IN_PROGRESS
        executor._handle_canceled_requests()
    assert all(request.state is State.GENERATION_COMPLETE for request in requests)
    return [request.context_current_position for request in requests]
