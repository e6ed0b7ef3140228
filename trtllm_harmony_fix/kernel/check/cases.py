"""The decoding steps that the kernel is tested on, in gpt-oss's shape, and a plain softmax to compare with."""

from typing import NamedTuple

import numpy as np

from .formats import Array, from_bf16, from_fp8, to_bf16, to_fp8

HEAD_SIZE = 64
GROUP_SIZE = 8  # query heads for each KV head
PAGE_SIZE = 32
WINDOW = 128
FP8_SCALE = 0.5


class AttentionCase(NamedTuple):
    tokens: int  # the tokens in the step: the last one emitted, then the drafts
    contexts: tuple[int, ...]  # for each request of the batch, the tokens before the step
    window: bool = True
    sinks: bool = True
    fp8: bool = False  # whether the KV cache is fp8; otherwise it is bf16
    kv_heads: int = 2  # gpt-oss has 8, but each is computed independently
    blocks: int = 1  # how many thread blocks split a request's keys, taking tiles in turn

    def __str__(self) -> str:
        parts = [f"{self.tokens} tokens after {' and '.join(map(str, self.contexts))}"]
        parts += ["window" if self.window else "full", "sinks" if self.sinks else "no sinks"]
        parts += ["fp8"] if self.fp8 else []
        parts += [f"{self.blocks} blocks"] if self.blocks > 1 else []
        return ", ".join(parts)


NEITHER_DEFECT = (AttentionCase(6, (20,), sinks=False), AttentionCase(8, (150,), window=False, sinks=False))
EACH_DEFECT = (
    AttentionCase(6, (200,), window=False),
    AttentionCase(6, (200,), sinks=False),
    AttentionCase(6, (200,)),
)  # each defect alone, then both together
CASES = (
    *NEITHER_DEFECT,
    *EACH_DEFECT,
    AttentionCase(6, (200,), fp8=True),
    # Either end of the window meets the edge of a page (32), of the window (128) or of the kernel's tile (256).
    AttentionCase(2, (31, 128)),
    AttentionCase(3, (127,)),
    AttentionCase(4, (254,), window=False),
    AttentionCase(5, (96,)),
    AttentionCase(7, (124,)),
    AttentionCase(8, (380,)),
)
SPLIT_CASES = (
    AttentionCase(6, (600,), window=False, sinks=False, kv_heads=1, blocks=2),
    AttentionCase(6, (1100, 300), window=False, kv_heads=1, blocks=4),  # the second request leaves two blocks idle
    AttentionCase(4, (600,), kv_heads=1, blocks=4),
    # The first two tokens may see no key of the second block's tile, which upstream's PR 19220 is about.
    AttentionCase(6, (254,), window=False, kv_heads=1, blocks=2),
)


class AttentionInputs(NamedTuple):
    queries: Array  # [request, token, KV head, head in its group, HEAD_SIZE]
    pool: Array  # [page, KV head, PAGE_SIZE, HEAD_SIZE]
    pages: Array  # [request, keys or values, page of the request]: its place in the pool
    sinks: Array  # [KV head, head in its group]


def inputs_of(case: AttentionCase) -> AttentionInputs:
    """Random inputs that are the same on every machine. Pages are shuffled, and unused slots hold stale numbers."""
    random, requests = np.random.RandomState(0), len(case.contexts)
    length = max(case.contexts) + case.tokens
    pages = random.permutation(requests * 2 * -(-length // PAGE_SIZE)).astype(np.int32).reshape(requests, 2, -1)
    queries = random.standard_normal((requests, case.tokens, case.kv_heads, GROUP_SIZE, HEAD_SIZE))
    pool = random.standard_normal((pages.size, case.kv_heads, PAGE_SIZE, HEAD_SIZE))
    # Each sink weighs about as much as all the keys together, so that a wrong sink shows in the output.
    sinks = np.log(min(length, WINDOW) if case.window else length) + random.uniform(-1, 1, (case.kv_heads, GROUP_SIZE))
    stored = to_fp8(pool / FP8_SCALE) if case.fp8 else to_bf16(pool)
    return AttentionInputs(to_bf16(queries), stored, pages, sinks.astype(np.float32))


def plain_attention(case: AttentionCase, inputs: AttentionInputs) -> Array:
    """The reference attention, computed in float64 one token at a time. The output has the shape of the queries."""
    queries = from_bf16(inputs.queries).astype(np.float64)
    pool = (from_fp8(inputs.pool) * FP8_SCALE if case.fp8 else from_bf16(inputs.pool)).astype(np.float64)
    output = np.empty_like(queries)
    for request, context in enumerate(case.contexts):
        keys, values = (np.concatenate(list(pool[pages]), axis=1) for pages in inputs.pages[request])
        for token in range(case.tokens):
            end = context + token + 1
            seen = slice(max(0, end - WINDOW) if case.window else 0, end)
            weights = np.exp(queries[request, token] @ keys[:, seen].swapaxes(1, 2) / np.sqrt(HEAD_SIZE))
            total = weights.sum(axis=-1) + (np.exp(inputs.sinks) if case.sinks else 0)
            output[request, token] = weights @ values[:, seen] / total[..., None]
    return output


def errors_by_token(output: Array, expected: Array) -> tuple[float, ...]:
    """For each token, the largest relative error of any head: the norm of the error over the expected output's norm."""
    errors = np.linalg.norm(output - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return tuple(np.where(np.isfinite(errors), errors, np.inf).max(axis=(0, 2, 3)).tolist())
