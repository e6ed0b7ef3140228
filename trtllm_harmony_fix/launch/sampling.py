"""Which sampling fields have an effect. Every release accepts them all, but older samplers ignore some."""

from typing import Any

from ..base.releases import Change, Release
from ..base.speculation import Speculation, setting
from ..serving.facts import SamplingFacts
from .engine_settings import SPECULATION, OptionChange, is_given
from .findings import Finding

_ALLOW = "allow_advanced_sampling"
ALLOW_SAMPLING = OptionChange(f"{SPECULATION}.{_ALLOW}", True, "the likeliest token would otherwise always win")
GREEDY = Finding(
    "sampling",
    "warning",
    "With this speculation the likeliest word always wins: a request's temperature and top_p do nothing.",
    "If you need sampling, use --harmony-engine no-speculation.",
)
_BASIC = frozenset({"temperature", "top_p", "top_k"})
_PENALTIES = frozenset({"presence_penalty", "frequency_penalty", "repetition_penalty"})
_FIELDS_ADDED_WITHOUT_DRAFTS = {
    Change.PENALTIES: _PENALTIES,
    Change.MIN_P: {"min_p"},
    Change.SEED: {"seed"},
    Change.MIN_TOKENS: {"min_tokens"},
}


def should_allow_sampling(engine_settings: Any, speculation: Speculation | None, release: Release) -> bool:
    """Whether to turn allow_advanced_sampling on.

    Some releases sample correctly under one-model speculation, but only with that option. A user's own value is kept.
    """
    must_be_told = release.has(Change.SOUND_SAMPLING_WITH_DRAFTS) and not release.has(Change.ALWAYS_SAMPLES_WITH_DRAFTS)
    is_one_model = bool(speculation and speculation.is_one_model)
    return must_be_told and is_one_model and not is_given(setting(engine_settings, SPECULATION), _ALLOW)


def sampling_facts(
    engine_settings: Any, speculation: Speculation | None, release: Release, *, is_allowed_by_us: bool
) -> SamplingFacts:
    if speculation and speculation.is_one_model:
        config = setting(engine_settings, SPECULATION)
        samples = is_allowed_by_us or setting(config, _ALLOW) or release.has(Change.ALWAYS_SAMPLES_WITH_DRAFTS)
        applied = set(_BASIC if samples else ())
        applied |= {"seed"} if release.has(Change.SEED_WITH_DRAFTS) else set()
        applied |= _PENALTIES if setting(config, "enable_penalty") else set()
        return SamplingFacts(frozenset(applied))
    is_in_cpp = (setting(engine_settings, "backend") or "pytorch") not in ("pytorch", "_autodeploy")
    is_in_cpp |= str(setting(engine_settings, "sampler_type")).endswith("TRTLLMSampler")
    added = [fields for change, fields in _FIELDS_ADDED_WITHOUT_DRAFTS.items() if is_in_cpp or release.has(change)]
    return SamplingFacts(_BASIC.union(*added), takes_logit_bias=is_in_cpp or release.has(Change.LOGIT_BIAS))
