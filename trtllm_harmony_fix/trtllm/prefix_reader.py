"""Puts tokens into the engine's cache, by asking for the one token that follows them."""

from ..serving.backend import ReadPrefix
from .attempts import EngineCall, EngineRequest

_DECIDE_WHOSE_CACHE = ("cache_salt", "lora_request", "conversation_params", "scheduling_params")


def prefix_reader(call: EngineCall) -> ReadPrefix:
    """It shares the cache of that request, but not its grammar or sampling. It holds none of its tokens."""
    generate, health, postproc, sampling_params = call.generate, call.health, call.postproc, type(call.params)
    arguments = {name: value for name, value in call.arguments.items() if name in _DECIDE_WHOSE_CACHE}

    async def read(tokens: list[int]) -> int:
        health.check()
        params = sampling_params(max_tokens=1, detokenize=False)
        more = {"_postproc_params": postproc()} if postproc else {}
        promise = generate(inputs=tokens, sampling_params=params, streaming=False, **arguments, **more)
        return (await EngineRequest(promise, health).next_output()).cached_tokens

    return read
