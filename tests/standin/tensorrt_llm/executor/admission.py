"""What the engine refuses. The messages keep the phrases by which a caller can tell them from its failures."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

from tensorrt_llm import IS_LATE
from tensorrt_llm.executor.engine import Death, Refusal

BASIC, PENALTIES = ("temperature", "top_p", "top_k"), ("presence_penalty", "frequency_penalty", "repetition_penalty")
ADVICE = "Leave it out, or disable speculative decoding."


def model_limit(args):
    config = Path(args.model, "config.json")  # a model given by name has none
    most = (json.loads(config.read_text()) if config.exists() else {}).get("max_position_embeddings", 131072)
    if os.environ.get("TLLM_ALLOW_LONG_MAX_MODEL_LEN") == "1":
        most = args.max_seq_len or most
    return min(most, args.max_seq_len or most, args.kv_cache_config.max_tokens or most)


def padded_limit(args):
    """What the worker calls its max_seq_len. A small cache lowers it, and leaves no room for drafts."""
    drafts = getattr(args.speculative_config, "max_draft_len", 0)
    padded = model_limit(args) + (3 * drafts or 1)
    return min(padded, args.kv_cache_config.max_tokens or padded)


def applied_fields(args):
    """Early samplers also read `min_tokens`, though they count the prompt. The rig measures this instead."""
    if not is_one_model(args):
        return (*BASIC, "min_tokens", *(("min_p", "seed", *PENALTIES) if IS_LATE else ()))
    if IS_LATE:
        return (*BASIC, "seed", *(PENALTIES if getattr(args.speculative_config, "enable_penalty", False) else ()))
    return BASIC if getattr(args.speculative_config, "allow_advanced_sampling", False) else ()


def is_one_model(args):
    return bool(args.speculative_config) and args.speculative_config.spec_dec_mode.use_one_engine()


def unsupported_option(params):
    """Under one-model speculation, in late releases."""
    options = {"min_p": params.min_p, "min_length": params.min_tokens, "embedding_bias": params.embedding_bias}
    name = next((name for name, value in options.items() if value), None)
    return name and f"{name} is not supported with one-model speculative decoding. {ADVICE}"


def admit(args, limit, length, params, role):
    if role not in (None, "context_and_generation") and not args.cache_transceiver_config:
        raise Death("kv_cache_transceiver is disabled")
    if (room := limit - length) <= 0:
        raise Refusal(_too_long(limit, length))
    if params.max_tokens is not None and params.max_tokens <= 0:
        raise Refusal(f"`max_tokens` ({params.max_tokens}) must be greater than 0")
    if IS_LATE and is_one_model(args):
        if params.logprobs is not None or params.return_context_logits:
            raise Refusal(f"Output options not supported with speculative decoding: logprobs. {ADVICE}")
        if problem := unsupported_option(params):
            raise Refusal(problem)
        is_penalised = params.presence_penalty or params.frequency_penalty or params.repetition_penalty not in (None, 1)
        if is_penalised and "presence_penalty" not in applied_fields(args):
            names = "repetition_penalty / presence_penalty / frequency_penalty"
            raise Refusal(f"{names} require 'enable_penalty: true'. {ADVICE}")
    return SimpleNamespace(max_tokens=min(room, params.max_tokens or room))


def _too_long(limit, length):
    if IS_LATE:
        return (
            f"This model's maximum context length is {limit} tokens. "
            f"However, your messages resulted in {length} tokens."
        )
    room = f"`default_max_tokens` ({limit - length})"
    return f"{room} must be greater than 0, {room} = max_seq_len ({limit}) - `splited_prompt_len` ({length})"
