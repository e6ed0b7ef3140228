"""Plays scripts for both the rig's executor and the stand-in's. It imports nothing of TensorRT-LLM."""

import array
import asyncio
import codecs
import itertools
import random
import sys
import time
from types import SimpleNamespace
from typing import NamedTuple

from cpu_rig import journal, kernel, model
from cpu_rig.prefix_cache import PrefixCache

_TOKENS_PER_SLICE = 8192
_CACHE_TOKENS, _BLOCK_TOKENS = 1 << 20, 32


class Failure(Exception):
    """The engine ends one request with an error."""


class Refusal(Failure):
    """The request's own fault, found before any token."""


class Crash(Failure):
    """An exception in the executor loop, which fails every running request."""


class Death(Exception):
    """An exception that ends the executor loop. The process lives on, and no request is ever answered again."""


class Step(NamedTuple):
    number: int
    tokens: list[int]
    finish: str | None  # the name of a FinishReason
    cached_tokens: int


class Engine:
    """It also stands for the worker's PyExecutor, whose names its public attributes have."""

    def __init__(self, *, speculates: bool, reuses_blocks: bool, pause: float, draft_length: int = 0):
        self._draft_length, self._chance = draft_length, random.Random(draft_length)
        self._speculates, self._pause, self._crashes = speculates, pause, []
        self._cache = PrefixCache() if reuses_blocks else PrefixCache(sequences=0)
        self.iter_counter, self.is_shutdown, self.active_requests = 0, False, []
        self.enable_kv_cache_reuse, self.kv_cache_manager = reuses_blocks, None

    @classmethod
    def for_settings(cls, args, *, pause: float) -> "Engine":
        cache, length = args.kv_cache_config, getattr(args.speculative_config, "max_draft_len", None) or 0
        engine = cls(
            speculates=bool(args.speculative_config),
            reuses_blocks=cache.enable_block_reuse,
            pause=pause,
            draft_length=length,
        )
        blocks = (cache.max_tokens or _CACHE_TOKENS) // _BLOCK_TOKENS
        engine.kv_cache_manager = SimpleNamespace(blocks_in_primary_pool=blocks, tokens_per_block=_BLOCK_TOKENS)
        return engine

    async def play(self, prompt_tokens, asked, admit, decode, is_aborted):
        """Yield a request's Steps, or raise Failure.

        `admit()` returns the request as the worker takes it, with its `max_tokens`, or raises Refusal or Death.
        `decode(admitted, tokens, accepted)` yields (new tokens, finish) for each step, or raises Crash or Death.
        """
        text, prompt, in_range = await _read(prompt_tokens)
        script, prefix, tokens = model.plan_nothing(text) if journal.only_reads(asked) else model.plan(text)
        if not prefix and (damaged := script.get("damaged", {}).get(str(self._draft_length))):
            tokens = model.encode(damaged)
        pauses = self._pauses(script)
        owner, crashes_before, said = (asked["salt"], asked["lora"]), len(self._crashes), array.array("q")
        entry = asked | {"script": script["name"], "prefix": prefix, "steps": 0, "generated": 0}
        entry |= {"kernel_is_edited": kernel.is_edited()}
        entry |= {"allowed_tokens": None, "cached_tokens": self._cache.reusable(owner, prompt)}
        self.active_requests.append(marker := object())
        try:
            await self._take_step()
            admitted = admit()
            if "refuse" in script or not in_range:
                raise Refusal(script.get("refuse", "Token ID out of range"))
            entry["allowed_tokens"] = admitted.max_tokens
            right = script.get("accepted", [5, 2, 4]) if self._speculates else [0]
            accepted = itertools.cycle([min(count, self._draft_length or count) for count in right])
            for _ in range(script.get("prefill_steps", 0)):
                await asyncio.sleep(script.get("step_seconds", self._pause))
                await self._take_step()
            for number, (new, finish) in enumerate(decode(admitted, tokens, accepted), 1):
                if number == script.get("dies"):
                    raise Death("CUDA error: an illegal memory access was encountered")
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
                await asyncio.sleep(next(pauses))
                await self._take_step()
                if len(self._crashes) > crashes_before:
                    raise Failure(self._crashes[crashes_before])
        except Failure as failure:
            self._crashes += [str(failure)] if isinstance(failure, Crash) else []
            journal.write(prompt, entry | {"finish": "REFUSED" if isinstance(failure, Refusal) else "FAILED"})
            raise
        except Death as death:
            print(f"Error in event loop: {death}", file=sys.stderr, flush=True)
            journal.write(prompt, entry | {"finish": "DIED"})
            self.is_shutdown = True
            await self._take_step()
        finally:
            self.active_requests.remove(marker)

    def _pauses(self, script):
        """A made-up cost of drafts keeps to a timetable, so that a busy machine does not add to it."""
        seconds = script.get("step_seconds", self._pause)
        if "draft_seconds" not in script:
            yield from itertools.repeat(seconds)
        seconds += script["draft_seconds"] * self._draft_length
        seconds *= 1 + script.get("noise", 0) * self._chance.uniform(-1, 1)
        for due in itertools.count(time.monotonic() + seconds, seconds):
            yield max(0, due - time.monotonic())

    async def _take_step(self) -> None:
        if self.is_shutdown:
            await asyncio.Event().wait()
        self.iter_counter += 1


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
