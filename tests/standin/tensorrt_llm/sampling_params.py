from dataclasses import dataclass


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: dict | None = None
    structural_tag: str | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = None
    min_tokens: int | None = None
    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    seed: int | None = None
    temperature: float | None = 1.0
    top_p: float | None = 1.0
    stop: list | str | None = None
    stop_token_ids: list | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    detokenize: bool = True
    guided_decoding: GuidedDecodingParams | None = None
