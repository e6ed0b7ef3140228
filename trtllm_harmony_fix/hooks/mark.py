"""The mark of a request that must accept no drafted token. It is a part of the request's cache salt.

The salt already reaches every rank and every choice. It is also in the key of each cache block, so a block that a
marked request reuses was written by a marked request.
"""

import functools
import hashlib
import importlib
from collections.abc import Callable
from typing import Any

from .patcher import Patcher

_RESERVED = "no-speculation"
_PREFIX = f"{_RESERVED}:"
_TAG, _HASH_BITS = 0x4E53, 48  # where the engine gets only a 64-bit hash of the salt, its top bits are the mark
_HASHER = "get_cache_salt_id"


def salt_for(given: str | None, *, is_marked: bool) -> str | None:
    """The same for the same client's salt, so that a conversation keeps its cache. No client's salt is a mark."""
    if given is None:
        return _PREFIX if is_marked else None
    if not (is_marked or given.startswith(_RESERVED)):
        return given
    return (_PREFIX if is_marked else _RESERVED) + hashlib.sha256(given.encode(errors="surrogatepass")).hexdigest()


def keep_through_hashing(patcher: Patcher) -> None:
    if not (original := getattr(_llm_module(), _HASHER, None)):
        return

    @functools.wraps(original)
    def get_cache_salt_id(cache_salt: str) -> int:
        number: int = original(cache_salt)
        if cache_salt.startswith(_PREFIX):
            return _TAG << _HASH_BITS | number % (1 << _HASH_BITS)
        return number ^ (1 << _HASH_BITS) if _has_tag(number) else number

    patcher.replace(_llm_module(), _HASHER, get_cache_salt_id)


def reader() -> Callable[[Any], bool]:
    """Tells whether a worker's LlmRequest is marked."""
    if hasattr(_llm_module(), _HASHER):
        return lambda request: _has_tag(request.cache_salt_id or 0)
    return lambda request: (request.cache_salt or "").startswith(_PREFIX)


def _has_tag(number: int) -> bool:
    return number >> _HASH_BITS == _TAG


def _llm_module() -> Any:
    return importlib.import_module("tensorrt_llm.llmapi.llm")
