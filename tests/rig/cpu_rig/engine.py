"""Plays scripts for both the rig's executor and the stand-in's. It imports nothing of TensorRT-LLM."""

import array
import asyncio
import codecs
import itertools
from typing import NamedTuple

from cpu_rig import journal, model
from cpu_rig.prefix_cache import PrefixCache

_TOKENS_PER_SLICE = 8192


class Failure(Exception):
    """The engine ends one request with an error."""


class Refusal(Failure):
    """The request's own fault, found before any token."""


class Crash(Failure):
    """An exception in the executor loop, which fails every running request."""


class Step(NamedTuple):
    number: int
    tokens: list[int]
    finish: str | None  # the name of a FinishReason
    cached_tokens: int


class Engine:
    def __init__(self, *, speculates: bool, reuses_blocks: bool, pause: float):
        self._speculates, self._pause, self._crashes = speculates, pause, []
        self._cache = PrefixCache() if reuses_blocks else PrefixCache(sequences=0)

    async def play(self, prompt_tokens, asked, admit, decode, is_aborted):
        """Yield a request's Steps, or raise Failure.

        `admit()` returns the request as the worker takes it, with its `max_tokens`, or raises Refusal.
        `decode(admitted, tokens, accepted)` yields (new tokens, finish) for each step, or raises Crash.
        """
        text, prompt, in_range = await _read(prompt_tokens)
        script, prefix, tokens = model.plan(text)
        owner, crashes_before, said = (asked["salt"], asked["lora"]), len(self._crashes), array.array("q")
        entry = asked | {"script": script["name"], "prefix": prefix, "steps": 0, "generated": 0}
        entry |= {"allowed_tokens": None, "cached_tokens": self._cache.reusable(owner, prompt)}
        try:
            admitted = admit()
            if "refuse" in script or not in_range:
                raise Refusal(script.get("refuse", "Token ID out of range"))
            entry["allowed_tokens"] = admitted.max_tokens
            accepted = itertools.cycle(script.get("accepted", [5, 2, 4]) if self._speculates else [0])
            for number, (new, finish) in enumerate(decode(admitted, tokens, accepted), 1):
                if number == script.get("error_at_step"):
                    raise Failure("out of KV cache")
                said.extend(new)
                entry |= {"steps": number, "generated": len(said)}
                if finish := finish or ("CANCELLED" if is_aborted() else None):
                    self._cache.add(owner, prompt + said[:-1])  # the last token was never an input
                    journal.write(prompt, entry | {"finish": finish})
                yield Step(number, new, finish, entry["cached_tokens"])
                if finish:
                    return
                await asyncio.sleep(script.get("step_seconds", self._pause))
                if len(self._crashes) > crashes_before:
                    raise Failure(self._crashes[crashes_before])
        except Failure as failure:
            self._crashes += [str(failure)] if isinstance(failure, Crash) else []
            journal.write(prompt, entry | {"finish": "REFUSED" if isinstance(failure, Refusal) else "FAILED"})
            raise


async def _read(tokens: list[int]) -> tuple[str, array.array, bool]:
    """A prompt's text, its ids, and whether they all exist. In slices, because this is the server's event loop."""
    decoder, parts, ids, in_range = codecs.getincrementaldecoder("utf-8")("replace"), [], array.array("q"), True
    for start in range(0, len(tokens), _TOKENS_PER_SLICE):
        if start:
            await asyncio.sleep(0)
        known = model.known(piece := tokens[start : start + _TOKENS_PER_SLICE])
        in_range &= len(known) == len(piece)
        ids.extend(piece)
        parts.append(decoder.decode(bytes(model.ENCODING._inner.decode_bytes(known))))
    return "".join(parts), ids, in_range
