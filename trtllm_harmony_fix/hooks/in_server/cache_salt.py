"""Hook `cache-salt`: sets the cache salt of each request to the engine, whichever route submits it.

The salt keeps apart the cached prompts of different API keys, and marks a request that must accept no drafted token.
"""

import hashlib
from typing import Any

from ...serving.access import CURRENT_OWNER
from ...trtllm import draftless
from ...trtllm.lookup import Upstream, locate
from ..patcher import Function, Patcher


def install(patcher: Patcher) -> None:
    @patcher.wrap(*locate("generate_with_salt"))
    def generate_async(original: Function, *args: Any, **kwargs: Any) -> Any:
        owned = _owners_salt(CURRENT_OWNER.get(), kwargs.get("cache_salt"))
        if salt := draftless.salt_for(owned, is_draftless=draftless.IS_DRAFTLESS.get()):
            kwargs["cache_salt"] = salt
        return original(*args, **kwargs)

    if Upstream().hash_cache_salt:

        @patcher.wrap(*locate("hash_cache_salt"))
        def get_cache_salt_id(original: Function, cache_salt: str) -> int:
            return draftless.tagged_hash(cache_salt, original(cache_salt))


def _owners_salt(owner: str, given: str | None) -> str | None:
    """Hashes the client's salt with the request's owner, so that no client can choose another owner's salt."""
    return hashlib.sha256(f"{owner}:{given or ''}".encode(errors="surrogatepass")).hexdigest() if owner else given
