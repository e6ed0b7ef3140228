"""Hook `cache-salt`: a draftless request gets the salt that says so, whoever submits it, and no other does."""

from typing import Any

from ..trtllm import draftless
from ..trtllm.lookup import Upstream, locate
from .patcher import Function, Patcher


def install(patcher: Patcher) -> None:
    @patcher.wrap(*locate("generate_with_salt"))
    def generate_async(original: Function, *args: Any, **kwargs: Any) -> Any:
        if salt := draftless.salt_for(kwargs.get("cache_salt"), is_draftless=draftless.IS_DRAFTLESS.get()):
            kwargs["cache_salt"] = salt
        return original(*args, **kwargs)

    if Upstream().hash_cache_salt:

        @patcher.wrap(*locate("hash_cache_salt"))
        def get_cache_salt_id(original: Function, cache_salt: str) -> int:
            return draftless.tagged_hash(cache_salt, original(cache_salt))
