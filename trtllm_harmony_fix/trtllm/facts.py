"""Reads the engine's facts off the plan, a server that is built, and the first rank's report."""

import dataclasses
import logging
from typing import Any, TypedDict

from ..base.speculation import Speculation, setting
from ..harmony.tokens import VOCABULARY_SIZE
from ..launch.plan import Plan
from ..serving.backend import KV_CACHE, PromptLimit
from ..serving.facts import EngineFacts
from .lookup import Upstream

logger = logging.getLogger(__name__)
_BLOCK_TOKENS = 32  # upstream's default


class EngineFigures(TypedDict, total=False):
    """What a worker reports about its engine.

    A figure is None if this release keeps it under another name. If no worker has reported, the dict is empty.
    """

    max_seq_len: int | None
    cache_tokens: int | None
    batch_size: int | None
    reuses_blocks: bool | None
    steps: int | None
    has_work: bool
    is_blocked: bool
    has_stopped: bool


def engine_settings_of(server: Upstream) -> Any:
    """The LLM's arguments. If they cannot be read, assume the worst case, which is that Eagle speculation is on."""
    return getattr(server.llm, "args", None) or {"speculative_config": {"decoding_type": "Eagle"}}


def tokenizer_size(server: Upstream) -> int:
    """The vocabulary size that upstream uses for the tensor of a `logit_bias`."""
    size = server.vocabulary_size or VOCABULARY_SIZE
    return int(size() if callable(size) else size)


def worker_figures(worker: Any) -> EngineFigures:
    """The figures that only the worker knows, once its engine is set up. This runs on another thread, and only reads.

    `worker` is None once it has been garbage-collected. That happens after an error in the worker, while its process
    lives on.
    """
    engine = getattr(worker, "engine", None)
    has_work = bool(getattr(engine, "active_requests", None) or getattr(engine, "waiting_queue", None))
    has_shut_down = getattr(worker, "doing_shutdown", False)
    return {
        "max_seq_len": getattr(worker, "max_seq_len", None),
        "cache_tokens": _cache_tokens(getattr(engine, "kv_cache_manager", None)),
        "batch_size": getattr(engine, "max_num_active_requests", None),
        "reuses_blocks": getattr(engine, "enable_kv_cache_reuse", None),
        "steps": getattr(engine, "iter_counter", None),
        "has_work": has_work,
        # The engine's loop goes on counting steps even while no request can be scheduled.
        "is_blocked": has_work and getattr(engine, "num_scheduled_requests", None) == 0,
        "has_stopped": worker is None or has_shut_down is True or getattr(engine, "is_shutdown", None) is True,
    }


def _cache_tokens(manager: Any) -> int | None:
    """The tokens that the KV cache holds, or None if that is unknown.

    Cache manager V2 counts the pages of all its layers together, which says nothing exact about tokens.
    """
    if any(kind.__name__.endswith("ManagerV2") for kind in type(manager).__mro__):
        return None
    return getattr(manager, "blocks_in_primary_pool", 0) * getattr(manager, "tokens_per_block", 0) or None


def engine_facts(server: Upstream, plan: Plan, figures: EngineFigures) -> EngineFacts:
    args = engine_settings_of(server)
    speculation, transceiver = plan.speculation, setting(args, "cache_transceiver_config")
    logits = getattr(server.model_config, "vocab_size", None) or VOCABULARY_SIZE
    takes_logit_bias = plan.sampling.takes_logit_bias and tokenizer_size(server) == logits
    reuses_blocks = setting(setting(args, "kv_cache_config"), "enable_block_reuse")
    return EngineFacts(
        speculation=speculation,
        sampling=dataclasses.replace(plan.sampling, takes_logit_bias=takes_logit_bias),
        context=_context(server, args, figures),
        prefill=_prefill(args),
        cache_tokens=figures.get("cache_tokens"),
        batch_size=figures.get("batch_size") or setting(args, "max_batch_size"),
        beam_width=setting(args, "max_beam_width") or 1,
        kernel=plan.kernel_status(),
        kernel_is_right=plan.kernel is not None and plan.kernel.is_right,
        grammar_backend=setting(args, "guided_decoding_backend"),
        has_lora=setting(args, "lora_config") is not None,
        is_disaggregated=transceiver is not None or server.role is not None,
        can_hand_over=bool(setting(transceiver, "backend")),
        reuses_blocks=bool(reuses_blocks) and figures.get("reuses_blocks") is not False,
        front_ends=server.front_ends or 1,
        responses_route_is_fatal=bool(speculation and speculation.is_one_model) and _asks_for_logprobs(server),
    )


def _context(server: Upstream, args: Any, figures: EngineFigures) -> PromptLimit | None:
    tokens = setting(args, "max_seq_len") or getattr(server.model_config, "max_position_embeddings", None)
    set_by, cache = "max_seq_len", _cache_for_one(figures, tokens)
    if cache and (room := cache - _held_by_graphs(args) - _padding(args)) < (tokens or cache):
        tokens, set_by = room, KV_CACHE
    return PromptLimit(tokens, set_by, tokens - 1) if tokens else None  # one token must be left to generate


def _cache_for_one(figures: EngineFigures, configured: int | None) -> int | None:
    """How many tokens of one request the KV cache can hold, or None if that is unknown.

    The worker's `max_seq_len` tells this only if it is below the configured one. Otherwise each release pads that
    figure differently, so the pool's size is used.
    """
    of_worker: int | None = figures.get("max_seq_len")
    if not (of_worker and configured) or of_worker < configured:
        return of_worker
    in_pool: int = figures.get("cache_tokens") or 0
    return in_pool if in_pool >= of_worker else None  # a smaller pool is only one of several


def _padding(args: Any) -> int:
    """The most room that a release needs beyond a request's end, for drafts and overlap."""
    speculation = Speculation.of(args)
    total = setting(setting(args, "speculative_config"), "max_total_draft_tokens")
    length = (speculation.draft_length or 0) if speculation else 0
    drafts = total or length
    for_overlap = 0 if setting(args, "disable_overlap_scheduler") else 1 + drafts
    for_draft_head = max(length - 1, 0) if speculation and speculation.is_one_model else 0
    return int(drafts + for_overlap + for_draft_head)


def _held_by_graphs(args: Any) -> int:
    """The tokens of the KV cache that padded CUDA graphs reserve: a block for each draft length.

    A request that needs those blocks waits for ever.
    """
    if not setting(setting(args, "cuda_graph_config"), "enable_padding"):
        return 0
    speculation = Speculation.of(args)
    blocks = 1 + ((speculation.draft_length or 0) if speculation else 0)
    return blocks * int(setting(setting(args, "kv_cache_config"), "tokens_per_block") or _BLOCK_TOKENS)


def _prefill(args: Any) -> PromptLimit | None:
    reads_in_parts = setting(args, "enable_chunked_prefill") or (setting(args, "backend") or "pytorch") != "pytorch"
    if reads_in_parts or not (tokens := setting(args, "max_num_tokens")):
        return None
    tokens *= setting(setting(args, "parallel_config"), "cp_size") or 1
    return PromptLimit(tokens, "max_num_tokens (without enable_chunked_prefill)", tokens)


def _asks_for_logprobs(server: Upstream) -> bool:
    """Whether upstream's own /v1/responses asks the engine for log probabilities when the request wants none."""
    try:
        return server.responses_request_class(model="", input="Hi").to_sampling_params().logprobs is not None
    except Exception as error:
        logger.info("TensorRT-LLM's own /v1/responses could not be probed, and counts as unsafe: %r", error)
        return True
