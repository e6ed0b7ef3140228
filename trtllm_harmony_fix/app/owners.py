"""Keeps each key's stored responses and cached prefixes from the other keys, or else stops the start."""

import os
from typing import NoReturn

from ..api.store import MAX_BYTES, Store
from ..serving.facts import EngineFacts
from ..trtllm.draftless import ignores_salts, may_reuse_blocks
from ..trtllm.facts import engine_settings_of
from ..trtllm.lookup import Upstream
from .process import Process

_NO_STORE = "TRTLLM_RESPONSES_API_DISABLE_STORE"
_BYTES_OF_ALL_STORES = 8 * MAX_BYTES


def separate_caches(server: Upstream, process: Process) -> None:
    if len(process.settings.api_key) < 2:
        return
    args = engine_settings_of(server)
    if setting := ignores_salts(args):
        _stop("cached prompts", f"the cache takes no notice of keys with {setting}", "Remove that setting")
    if may_reuse_blocks(args) and (hook := process.hooks.apply("cache-salt")).state == "unfit":
        _stop("cached prompts", hook.detail, "Set kv_cache_config.enable_block_reuse to false")


def our_store(server: Upstream, process: Process, facts: EngineFacts) -> Store | None:
    if os.environ.get(_NO_STORE) or facts.front_ends > 1:
        return None
    # Upstream's own store is also off with postprocess workers, which are no obstacle to ours.
    if server.stores_responses is False and not server.llm.args.num_postprocess_workers:
        return None
    return Store(min(MAX_BYTES, _BYTES_OF_ALL_STORES // max(len(process.settings.api_key), 1)))


def separate_upstreams_store(server: Upstream, process: Process) -> None:
    """For when /v1/responses is left to upstream."""
    if server.stores_responses is False:
        return
    if (hook := process.hooks.apply("response-store")).state == "unfit" and len(process.settings.api_key) > 1:
        _stop("stored responses", hook.detail, f"Set {_NO_STORE}=1")


def _stop(what: str, cause: str, remedy: str) -> NoReturn:
    raise SystemExit(f"trtllm-harmony: the keys would share their {what}, because {cause}. {remedy}, or use one key.")
