"""What this engine really does. It is worked out once, and admission, the guard and the status all read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..base.speculation import Speculation
from .backend import PromptLimit


@dataclass(frozen=True)
class SamplingFacts:
    applied: frozenset[str] = frozenset()  # the preferences that have an effect
    takes_logit_bias: bool = False

    @property
    def is_greedy(self) -> bool:
        return "temperature" not in self.applied


@dataclass(frozen=True)
class EngineFacts:
    speculation: Speculation | None
    sampling: SamplingFacts
    context: PromptLimit | None = None  # the limit on a prompt and its reply together
    prefill: PromptLimit | None = None  # the limit on a prompt, if it must be read in one step
    cache_tokens: int | None = None  # the KV cache's size, for all requests together
    batch_size: int | None = None  # the sequences that can run at once
    beam_width: int = 1
    kernel: Mapping[str, Any] = field(default_factory=dict)
    kernel_is_right: bool = False
    grammar_backend: str | None = None
    has_lora: bool = False
    is_disaggregated: bool = False
    can_hand_over: bool = False  # whether a KV cache can be moved to or from another server
    reuses_blocks: bool = False
    front_ends: int = 1  # processes that answer HTTP
    responses_route_is_fatal: bool = False  # upstream's /v1/responses may ask for log probabilities unbidden

    @property
    def is_one_model(self) -> bool:
        return bool(self.speculation and self.speculation.is_one_model)

    @property
    def has_xgrammar(self) -> bool:
        """Of the grammar backends, only xgrammar can start a grammar at the answer, after the model's reasoning."""
        return self.grammar_backend == "xgrammar"

    def prompt_limit(self, *, is_prefilled: bool = False) -> PromptLimit | None:
        limits = [self.context] if is_prefilled else [self.context, self.prefill]
        return min(filter(None, limits), key=lambda limit: limit.longest, default=None)

    def to_json(self) -> dict[str, Any]:
        """The part of /harmony/status that describes the engine."""
        limit, speculation = self.prompt_limit(), self.speculation
        return {
            "kernel": dict(self.kernel),
            "context": limit and {"tokens": limit.tokens, "set_by": limit.setting},
            "engine": {
                "speculation": speculation and vars(speculation),
                "cache_tokens": self.cache_tokens,
                "sampling": sorted(self.sampling.applied),
                "logit_bias": self.sampling.takes_logit_bias,
                "grammar_backend": self.grammar_backend,
                "lora": self.has_lora,
                "disaggregated": self.is_disaggregated,
            },
            "front_ends": self.front_ends,
        }
