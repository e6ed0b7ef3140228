from dataclasses import dataclass


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: dict | None = None
    regex: str | None = None
    grammar: str | None = None
    structural_tag: str | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = 32
    min_tokens: int | None = None
    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = 1.0
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    embedding_bias: range | None = None
    logprobs: int | None = None
    return_context_logits: bool = False
    stop: list | str | None = None
    stop_token_ids: list | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    detokenize: bool = True
    guided_decoding: GuidedDecodingParams | None = None
    return_perf_metrics: bool = False

    def __post_init__(self):
        self.best_of = self.best_of or self.n
        if not 0 <= (self.top_p or 0) <= 1:
            raise ValueError(f"top_p={self.top_p} is not between 0 and 1")
        for name in ("top_k", "temperature"):
            if (getattr(self, name) or 0) < 0:
                raise ValueError(f"{name}={getattr(self, name)} is negative")
        if self.best_of < self.n:
            raise ValueError("best_of is less than n")
        if self.best_of > 1 and not self.use_beam_search and (self.temperature == 0 or self.top_k == 1):
            raise ValueError("greedy decoding gives only one choice")
