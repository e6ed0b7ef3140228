"""Counts and logs what happened to each turn, and gives the counts to Prometheus. No user's text comes here."""

import collections
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..harmony.faults import Fault
from ..turn.result import Outcome
from ..turn.runner import History

logger = logging.getLogger(__name__)
_TOTALS = {
    "engine_requests": "Requests submitted to the engine.",
    "resumes": "Turns submitted again after damage.",
    "discarded_tokens": "Generated tokens that no reply kept.",
    "guard_rejections": "Requests refused because the fix is not in place.",
    "passed_to_upstream": "Requests to our routes that only TensorRT-LLM's own handler could read.",
}
_AUDIT = {
    "steps": ("speculation_steps_total", "Steps that verified drafts, summed over requests."),
    "accepted_tokens": ("accepted_tokens_total", "Tokens that those steps gave, at least one each."),
    "accepted_tokens_per_step": ("accepted_tokens_per_step", "Their mean since the start."),
    "mismatches": ("sampler_mismatches_total", "Steps that did not append the tokens that they accepted."),
}


class Metrics:
    def __init__(self) -> None:
        self.turns = collections.Counter(dict.fromkeys((outcome.value for outcome in Outcome), 0))
        self.faults: collections.Counter[str] = collections.Counter()
        self.totals = collections.Counter(dict.fromkeys(_TOTALS, 0))

    def record(self, request_id: str, history: History) -> None:
        outcome = (history.outcome or Outcome.DISCONNECTED).value
        self.turns[outcome] += 1
        self.totals.update(
            engine_requests=len(history.attempts), resumes=history.resumes, discarded_tokens=history.discarded_tokens
        )
        self.record_faults(request_id, history.faults, f"outcome={outcome} resumes={history.resumes}")

    def record_faults(self, request_id: str, faults: Iterable[Fault], summary: str) -> None:
        if faults := list(faults):
            self.faults.update(fault.code for fault in faults)
            level = logging.INFO if all(fault.is_steering for fault in faults) else logging.WARNING
            codes = ",".join(fault.code for fault in faults)
            logger.log(level, "request=%s %s faults=%s", ascii(request_id[:100])[1:-1], summary, codes)

    def snapshot(self) -> dict[str, Any]:
        return {"turns": dict(self.turns), "faults": dict(self.faults), **self.totals}


def prometheus_text(status: Mapping[str, Any]) -> bytes:
    # Not at the top: TensorRT-LLM's own metrics need a variable that it sets before this is first imported.
    from prometheus_client import core, generate_latest

    def collect() -> Iterator[core.Metric]:
        for name, meaning, label, values in _families(status):
            kind = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
            family = kind(f"trtllm_harmony_{name}", meaning, labels=[label] if label else [])
            for key, value in values.items():
                family.add_metric([key], value)
            yield family

    registry: Any = SimpleNamespace(collect=collect)
    return re.sub(rb"\.0\n", b"\n", generate_latest(registry))  # counts stay whole numbers, for scripts that read them


def _families(status: Mapping[str, Any]) -> Iterator[tuple[str, str, str, Mapping[str, float]]]:
    counters = status["counters"]
    yield (
        "hook_applied",
        "1 if the hook is in place.",
        "hook",
        {h["name"]: h["state"] == "applied" for h in status["hooks"]},
    )
    yield "turns_total", "Turns, by outcome.", "outcome", counters["turns"]
    yield "faults_total", "Turns with each fault.", "code", counters["faults"]
    for name, meaning in _TOTALS.items():
        yield f"{name}_total", meaning, "", {"": counters[name]}
    audits = {str(worker["rank"]): worker["audit"] for worker in status.get("workers", ()) if worker["audit"]}
    for key, (name, meaning) in _AUDIT.items():
        yield name, meaning, "rank", {rank: audit[key] for rank, audit in audits.items() if audit[key] is not None}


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
