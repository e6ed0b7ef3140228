import os
import sys

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TIKTOKEN_ENCODINGS_BASE", os.path.join(sys.prefix, "share", "vocabulary"))
for variable in [name for name in os.environ if name.startswith("TRTLLM_HARMONY")]:
    del os.environ[variable]

settings.register_profile("all", derandomize=True, deadline=None, database=None, max_examples=300)
settings.register_profile("quick", settings.get_profile("all"), max_examples=60)
settings.register_profile("fuzz", deadline=None, max_examples=15_000, suppress_health_check=list(HealthCheck))
HOW_TO_RUN = {
    "scripts/test --all": "that are slow or need more installed (run scripts/test --all)",
    "TRTLLM_SRC": "that need TensorRT-LLM's source (set TRTLLM_SRC, as tests/rig/README.md says)",
}


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Run the slow tests too.")


def pytest_configure(config):
    if not config.getoption("hypothesis_profile"):
        settings.load_profile("all" if config.getoption("all") else "quick")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("all"):
            item.add_marker(pytest.mark.skip(reason="slow; see scripts/test --all"))


def pytest_unconfigure(config):
    """One last line on what was left out."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter and not hasattr(config, "workerinput") and (skipped := reporter.stats.get("skipped")):
        reasons = [report.longrepr[2] for report in skipped]
        counts = {how: sum(sign in reason for reason in reasons) for sign, how in HOW_TO_RUN.items()}
        counts["that do not apply here"] = len(reasons) - sum(counts.values())
        reporter.write_line(f"Skipped: {'; '.join(f'{count} {how}' for how, count in counts.items() if count)}.")
