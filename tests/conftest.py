import os
import sys

from hypothesis import HealthCheck, settings

os.environ.setdefault("TIKTOKEN_ENCODINGS_BASE", os.path.join(sys.prefix, "share", "vocabulary"))
for variable in [name for name in os.environ if name.startswith("TRTLLM_HARMONY")]:
    del os.environ[variable]

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=300)
settings.register_profile("fuzz", deadline=None, max_examples=15_000, suppress_health_check=list(HealthCheck))
settings.load_profile("quick")
