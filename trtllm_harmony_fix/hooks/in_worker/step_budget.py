"""Hook `step-budget`: a step fits max_num_tokens even if none of its prompts is found in the cache.

Some releases charge a prompt only for the tokens that they expect not to reuse. If they then reuse less, the step
overflows and the engine dies. A cached prompt loses nothing by a shorter chunk, which starts after the reused tokens.
"""

from typing import Any

from ...trtllm.lookup import locate
from ..patcher import Function, Patcher

_UNIT_WITH_A_WINDOW = 256  # with an attention window, upstream's kernel takes this many tokens at a time


def install(patcher: Patcher) -> None:
    @patcher.wrap(*locate("schedule"))
    def schedule(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        scheduled = original(self, *args, **kwargs)
        patcher.guarded(_fit_step, self, scheduled)
        return scheduled


def _fit_step(executor: Any, scheduled: Any) -> None:
    batch = scheduled[0]
    if not (prompts := batch.context_requests) or not executor.max_num_tokens:
        return
    room = executor.max_num_tokens - sum(1 + request.num_draft_tokens for request in batch.generation_requests)
    if sum(request.context_chunk_size for request in prompts) <= room:
        return
    chunks = _chunks_that_fit(executor, prompts, room)
    if not (chunks or batch.generation_requests):
        return  # an empty step would make no room, so the prompt would wait for ever
    kept = [request for request in prompts if request.request_id in chunks]
    for request in kept:
        request.context_chunk_size = chunks[request.request_id]
    kept.sort(key=lambda request: request.is_last_context_chunk)  # the sampler expects last chunks at the end
    if hasattr(batch, "reset_context_requests"):
        batch.reset_context_requests(kept)
    else:
        batch.context_requests = kept


def _chunks_that_fit(executor: Any, prompts: list[Any], room: int) -> dict[int, int]:
    """The chunk size for each prompt that fits in `room`, by request id.

    Prompts are taken oldest first, and none overtakes an older one, so none can starve.
    """
    scheduled, chunks = {request.request_id for request in prompts}, {}
    for request in executor.active_requests:
        if request.request_id not in scheduled:
            continue
        if (size := request.context_chunk_size) > room:
            if not executor.llm_args.enable_chunked_prefill:
                break
            size = room - room % _chunk_unit(executor.llm_args.kv_cache_config)
        if size <= 0:
            break
        chunks[request.request_id] = size
        room -= size
    return chunks


def _chunk_unit(cache: Any) -> int:
    return int(max(cache.tokens_per_block, _UNIT_WITH_A_WINDOW if cache.max_attention_window else 0))
