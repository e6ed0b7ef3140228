"""A draftless request accepts no drafted token. Its cache salt says so.

The salt already reaches every rank and every choice. It is also in the key of each cache block, so a block that a
draftless request reuses was written by a draftless request.
"""

import hashlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from .lookup import Upstream

IS_DRAFTLESS = ContextVar("is_draftless", default=False)  # true while a draftless request is being submitted
_RESERVED = "no-speculation"
_PREFIX = f"{_RESERVED}:"
_TAG, _HASH_BITS = 0x4E53, 48  # where the engine gets only a 64-bit hash of the salt, its top bits are the tag


def salt_for(given: str | None, *, is_draftless: bool) -> str | None:
    """The cache salt to give the engine, from the client's salt if it sent one.

    The result is stable, so that a conversation keeps its cache. A client's salt that looks like ours is hashed, so
    that it cannot mark a request as draftless.
    """
    if given is None:
        return _PREFIX if is_draftless else None
    if not (is_draftless or given.startswith(_RESERVED)):
        return given
    return (_PREFIX if is_draftless else _RESERVED) + hashlib.sha256(given.encode(errors="surrogatepass")).hexdigest()


def tagged_hash(salt: str, number: int) -> int:
    """Upstream's hash of a salt, with the tag if and only if the request is draftless."""
    if salt.startswith(_PREFIX):
        return _TAG << _HASH_BITS | number % (1 << _HASH_BITS)
    return number ^ (1 << _HASH_BITS) if _has_tag(number) else number


def recogniser() -> Callable[[Any], bool]:
    """Returns a function that tells whether a worker's LlmRequest is draftless."""
    if Upstream().hash_cache_salt:
        return lambda request: _has_tag(request.cache_salt_id or 0)
    return lambda request: (request.cache_salt or "").startswith(_PREFIX)


def _has_tag(number: int) -> bool:
    return number >> _HASH_BITS == _TAG
