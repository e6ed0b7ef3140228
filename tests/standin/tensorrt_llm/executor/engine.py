"""The stand-in's engine loop. It runs in the server's process, and each request steps by itself."""

import array
import asyncio
import itertools
import sys
import time
from types import SimpleNamespace
from typing import NamedTuple

from tensorrt_llm.executor.prefix_cache import PrefixCache

from cpu_rig import journal, model
from cpu_rig.play import Play

_CACHE_TOKENS, _BLOCK_TOKENS = 1 << 20, 32


class Failure(Exception):
    """The engine ends one request with an error."""


class Refusal(Failure):
    """The request's own fault, found before any token."""


class Crash(Failure):
    """An exception in the executor loop, which fails every running request."""


class Death(Exception):
    """An exception that ends the executor loop. In a step, it first fails the running requests.

    The process lives on, and no later request is answered.
    """


class Step(NamedTuple):
    number: int
    tokens: list[int]
    finish: str | None  # the name of a FinishReason
    cached_tokens: int


class Engine:
    """It also stands for the worker's PyExecutor, whose names its public attributes have."""

    def __init__(self, *, speculates: bool, reuses_blocks: bool):
        self._speculates, self._crashes, self._ids = speculates, [], itertools.count()
        self._cache = PrefixCache() if reuses_blocks else PrefixCache(sequences=0)
        self.iter_counter, self.is_shutdown, self.active_requests = 0, False, []
        self.enable_kv_cache_reuse, self.kv_cache_manager = reuses_blocks, None

    @classmethod
    def for_settings(cls, args) -> "Engine":
        cache = args.kv_cache_config
        Play.begin(getattr(args.speculative_config, "max_draft_len", None) or 0)
        engine = cls(speculates=bool(args.speculative_config), reuses_blocks=cache.enable_block_reuse)
        blocks = (cache.max_tokens or _CACHE_TOKENS) // _BLOCK_TOKENS
        engine.kv_cache_manager = SimpleNamespace(blocks_in_primary_pool=blocks, tokens_per_block=_BLOCK_TOKENS)
        return engine

    async def play(self, prompt_tokens, asked, admit, decode, is_aborted):
        """Yield a request's Steps, or raise Failure.

        `admit()` returns the request as the worker takes it, with its `max_tokens`, or raises Refusal or Death.
        `decode(admitted, tokens, accepted)` yields (new tokens, finish) for each step, or raises Crash or Death.
        """
        prompt, play, is_in_range = await _read(prompt_tokens, asked)
        script, owner, crashes_before = play.script, (asked["salt"], asked["lora"]), len(self._crashes)
        said, pauses = array.array("q"), _pauses(play)
        entry = {"script": script.get("name"), "prefix": play.prefix}
        entry["cached_tokens"] = self._cache.reusable(owner, prompt)
        journal.begin(request_id := next(self._ids), prompt, asked)
        self.active_requests.append(request_id)
        try:
            await self._take_step()
            admitted = admit()
            if "refuse" in script or not is_in_range:
                raise Refusal(script.get("refuse", "Token ID out of range"))
            entry["allowed_tokens"] = admitted.max_tokens
            right = script.get("accepted", [5, 2, 4]) if self._speculates else [0]
            accepted = itertools.cycle([min(count, play.draft_length or count) for count in right])
            if seconds := script.get("prefill_seconds"):
                await asyncio.sleep(seconds * (len(prompt) - entry["cached_tokens"]))
            for _ in range(play.prefill_steps_left):
                await asyncio.sleep(play.step_seconds)
                await self._take_step()
            for number, (new, finish) in enumerate(decode(admitted, play.tokens, accepted), 1):
                if number == script.get("dies"):
                    raise Death("CUDA error: an illegal memory access was encountered")
                if number == script.get("error_at_step"):
                    raise Failure("out of KV cache")
                said.extend(new)
                entry |= {"steps": number, "generated": len(said)}
                if finish := finish or ("CANCELLED" if is_aborted() else None):
                    self._cache.add(owner, prompt + said[:-1])  # the last token was never an input
                    journal.end(request_id, finish, **entry)
                yield Step(number, new, finish, entry["cached_tokens"])
                if finish:
                    return
                await asyncio.sleep(next(pauses))
                if len(self._crashes) > crashes_before:
                    raise Failure(self._crashes[crashes_before])
                await self._take_step()
        except Failure as failure:
            self._crashes += [str(failure)] if isinstance(failure, Crash) else []
            journal.end(request_id, "REFUSED" if isinstance(failure, Refusal) else "FAILED", **entry)
            raise
        except Death as death:
            print(f"Error in event loop: {death}", file=sys.stderr, flush=True)
            journal.end(request_id, "DIED", **entry)
            self.is_shutdown = True
            if "allowed_tokens" in entry:
                self._crashes.append(str(death))
                raise Failure(str(death)) from death
            await self._take_step()
        finally:
            self.active_requests.remove(request_id)

    async def _take_step(self) -> None:
        if self.is_shutdown:
            await asyncio.Event().wait()
        self.iter_counter += 1


def _pauses(play):
    """A made-up cost of drafts keeps to a timetable, so that a busy machine does not add to it."""
    if "draft_seconds" not in play.script:
        yield from itertools.repeat(play.step_seconds)
    for due in itertools.count(time.monotonic() + play.step_seconds, play.step_seconds):
        yield max(0, due - time.monotonic())


async def _read(tokens: list[int], asked: dict) -> tuple[array.array, Play, bool]:
    """A prompt's ids, its play, and whether the ids all exist. A long one is read off the server's event loop."""

    def read():
        is_in_range = min(tokens) >= 0 and max(tokens) < model.VOCABULARY_SIZE
        return array.array("q", tokens), Play(tokens, only_reads=journal.only_reads(asked)), is_in_range

    return read() if len(tokens) < model.TOKENS_PER_SLICE else await asyncio.to_thread(read)
