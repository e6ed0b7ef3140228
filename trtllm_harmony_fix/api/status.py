"""GET /harmony/status and GET /harmony/metrics."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from fastapi import FastAPI
from fastapi.responses import JSONResponse, PlainTextResponse

_TOTALS = {
    "engine_requests": "Requests submitted to the engine.",
    "resumes": "Turns submitted again after damage.",
    "discarded_tokens": "Generated tokens that no reply kept.",
    "guard_rejections": "Requests refused because the fix is not in place.",
}
_AUDIT = {
    "steps": ("speculation_steps_total", "counter", "Steps that verified drafts, summed over requests."),
    "accepted_tokens": ("accepted_tokens_total", "counter", "Tokens that those steps gave, at least one each."),
    "accepted_tokens_per_step": ("accepted_tokens_per_step", "gauge", "Their mean since the start."),
    "mismatches": ("sampler_mismatches_total", "counter", "Steps that did not append the tokens that they accepted."),
}


class Metric(NamedTuple):
    name: str
    kind: str
    help: str
    label: str | None
    values: Mapping[str, float]  # by label value, or under "" if it has no label


def add_status_routes(app: FastAPI, status: Callable[[], dict[str, Any]]) -> None:
    async def harmony_status() -> JSONResponse:
        return JSONResponse(status())

    async def harmony_metrics() -> PlainTextResponse:
        return PlainTextResponse(prometheus_text(status()), media_type="text/plain; version=0.0.4")

    app.add_api_route("/harmony/status", harmony_status, methods=["GET"])
    app.add_api_route("/harmony/metrics", harmony_metrics, methods=["GET"])


def metrics(status: Mapping[str, Any]) -> Iterator[Metric]:
    counters = status["counters"]
    applied = {hook["name"]: int(hook["state"] == "applied") for hook in status["hooks"]}
    yield Metric("trtllm_harmony_hook_applied", "gauge", "1 if the hook is in place.", "hook", applied)
    yield Metric("trtllm_harmony_turns_total", "counter", "Turns, by outcome.", "outcome", counters["turns"])
    yield Metric("trtllm_harmony_faults_total", "counter", "Turns with each fault.", "code", counters["faults"])
    for name, meaning in _TOTALS.items():
        yield Metric(f"trtllm_harmony_{name}_total", "counter", meaning, None, {"": counters[name]})
    audits = {str(worker["rank"]): worker["audit"] for worker in status.get("workers", ()) if worker["audit"]}
    for key, (name, kind, meaning) in _AUDIT.items():
        values = {rank: audit[key] for rank, audit in audits.items() if audit[key] is not None}
        yield Metric(f"trtllm_harmony_{name}", kind, meaning, "rank", values)


def prometheus_text(status: Mapping[str, Any]) -> str:
    lines = []
    for name, kind, meaning, label, values in metrics(status):
        lines += [f"# HELP {name} {meaning}", f"# TYPE {name} {kind}"]
        lines += [f'{name}{{{label}="{key}"}} {value}' if label else f"{name} {value}" for key, value in values.items()]
    return "\n".join(lines) + "\n"
