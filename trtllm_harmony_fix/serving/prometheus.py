"""Gives the figures of the status to Prometheus."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .metrics import TOKEN_KINDS, TOTALS

_AUDIT = {
    "steps": ("speculation_steps_total", "Steps that verified drafts, summed over requests."),
    "accepted_tokens": ("accepted_tokens_total", "Tokens that those steps gave, at least one each."),
    "accepted_tokens_per_step": ("accepted_tokens_per_step", "Their mean since the start."),
    "mismatches": ("sampler_mismatches_total", "Steps that did not append the tokens that they accepted."),
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its turn's first token.",
    "time_per_output_token_seconds": "Each turn's mean time for a token after the first.",
}


def prometheus_text(status: Mapping[str, Any]) -> bytes:
    # Imported late, because TensorRT-LLM must set an environment variable before prometheus_client is first imported.
    from prometheus_client import core, generate_latest

    def collect() -> Iterator[core.Metric]:
        for name, meaning, label, values in _families(status):
            kind = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
            family = kind(f"trtllm_harmony_{name}", meaning, labels=[label] if label else [])
            for key, value in values.items():
                family.add_metric([key], value)
            yield family
        tokens = core.CounterMetricFamily("trtllm_harmony_key_tokens_total", "Tokens, by key.", labels=["key", "kind"])
        for (key, used), kind_of_token in itertools.product(status["keys"].items(), TOKEN_KINDS):
            tokens.add_metric([key, kind_of_token], used[f"{kind_of_token}_tokens"])
        yield tokens
        for name, meaning in _HISTOGRAMS.items():
            times = status["times"][name]
            buckets = list(times["buckets"].items())
            yield core.HistogramMetricFamily(f"trtllm_harmony_{name}", meaning, buckets, times["sum"])

    registry: Any = SimpleNamespace(collect=collect)
    return re.sub(rb"\.0\n", b"\n", generate_latest(registry))  # counts stay whole numbers, for scripts that read them


def _families(status: Mapping[str, Any]) -> Iterator[tuple[str, str, str, Mapping[str, float]]]:
    counters = status["counters"]
    applied = {hook["name"]: hook["state"] == "applied" for hook in status["hooks"]}
    yield "hook_applied", "1 if the hook is in place.", "hook", applied
    yield "requests_running", "Requests under way, on any route.", "", {"": status["requests_running"]}
    yield "requests_waiting", "Turns that wait for a slot in the engine.", "", {"": status["requests_waiting"]}
    yield "key_turns_total", "Turns, by key.", "key", {key: used["turns"] for key, used in status["keys"].items()}
    yield "turns_total", "Turns, by outcome.", "outcome", counters["turns"]
    yield "faults_total", "Turns with each fault.", "code", counters["faults"]
    for name, meaning in TOTALS.items():
        yield f"{name}_total", meaning, "", {"": counters[name]}
    audits = {str(worker["rank"]): worker["audit"] for worker in status.get("workers", ()) if worker["audit"]}
    for key, (name, meaning) in _AUDIT.items():
        yield name, meaning, "rank", {rank: audit[key] for rank, audit in audits.items() if audit[key] is not None}
    accepted = status["drafts"]["accepted"] if status["drafts"] else {}
    yield "accepted_drafts_total", "Drafts accepted at each position of a step, from 1.", "position", accepted


async def with_our_metrics(
    app: ASGIApp, status: Callable[[], Mapping[str, Any]], scope: Scope, receive: Receive, send: Send
) -> None:
    """Upstream's /prometheus/metrics, followed by ours."""
    # Ask for plain text: nothing can follow gzip's end, or OpenMetrics' `# EOF`.
    scope["headers"] = [header for header in scope["headers"] if header[0] not in (b"accept", b"accept-encoding")]
    ours = b""

    async def send_with_ours(message: Message) -> None:
        nonlocal ours
        if message["type"] == "http.response.start" and message["status"] == 200:
            ours = prometheus_text(status())
            message["headers"] = [header for header in message["headers"] if header[0].lower() != b"content-length"]
        elif message["type"] == "http.response.body" and not message.get("more_body"):
            message["body"] = message.get("body", b"") + ours
        await send(message)

    await app(scope, receive, send_with_ours)
