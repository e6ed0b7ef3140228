"""Plans from made-up circumstances: gpt-oss on a Spark, on 1.3.0rc13, whose kernel is defective and can be repaired."""

import dataclasses

from trtllm_harmony_fix.base.catalogue import Conditions
from trtllm_harmony_fix.base.releases import Release
from trtllm_harmony_fix.kernel.diagnosis import Diagnosis
from trtllm_harmony_fix.kernel.gpu import Gpu
from trtllm_harmony_fix.launch.decide import Circumstances, decide
from trtllm_harmony_fix.launch.settings import Settings

EAGLE = {"speculative_config": {"decoding_type": "Eagle", "max_draft_len": 3}}
OPTIONAL = {"speculative_config.allow_advanced_sampling", "kv_cache_config.host_cache_size"}


def plan_for(engine_settings, version="1.3.0rc13", defect="defective", settings=None, **changes):
    kernel = Diagnosis({"sinks": defect, "window": defect}, in_use="speculative_config" in engine_settings)
    given = Circumstances(
        settings=Settings(**settings or {}),
        engine_settings=engine_settings,
        environment={},
        early_conditions=Conditions(has_command=True),
        release=Release(version),
        gpu=Gpu("GB10", 121),
        kernel=kernel,
        incompatibilities={},
        known_options=OPTIONAL,
    )
    return decide(dataclasses.replace(given, **changes))
