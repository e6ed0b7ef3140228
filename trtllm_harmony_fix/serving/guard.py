"""Where the fix is not in place, warns, and refuses requests that speculation could fail in silence."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..api.body import load_json
from ..api.errors import BadRequest

logger = logging.getLogger(__name__)
_REMEDY = (
    "Serve without speculative_config, or see /harmony/status for the hooks that are not in place. "
    "--harmony-unfixed warn serves such requests anyway."
)


@dataclass(frozen=True)
class Guard:
    """It judges every request that the service does not answer, so it needs no list of upstream's routes."""

    mode: str = "auto"
    speculation: bool = False
    is_at_risk: bool = False  # the model is gpt-oss, or may be, and speculation is on, or may be
    unfixed_routes: Sequence[str] = ()  # those of ours that upstream is left to answer
    logprobs_are_fatal: bool = False

    @property
    def action(self) -> str:
        return self.mode if self.mode != "auto" else "reject"

    def to_json(self) -> dict[str, Any]:
        return {
            "mode": self.mode,
            "speculation": self.speculation,
            "unfixed_routes": list(self.unfixed_routes),
            "rejects_tools": bool(self.unfixed_routes) and self.action != "warn",
            "rejects_tools_elsewhere": self.is_at_risk and self.action != "warn",
        }

    def announce(self) -> None:
        if not self.unfixed_routes:
            return
        problem = _unfixed(self.unfixed_routes)
        if self.action == "warn":
            logger.warning("%s Tool calls there can be lost in silence.", problem)
        else:
            logger.warning("%s Requests with tools there get HTTP 400, speculation_fix_missing. %s", problem, _REMEDY)

    def refusal(self, path: str, raw: bytes) -> BadRequest | None:
        try:
            request = load_json(raw)
        except (ValueError, RecursionError):
            return None  # the route will refuse it
        if self.action != "warn" and not path.endswith("/count_tokens") and _carries_tools(request):
            problem = (
                f"cannot be served: with speculative decoding on, this route can lose gpt-oss tool calls. {_REMEDY}"
            )
            return BadRequest("tools", problem, code="speculation_fix_missing")
        if self.logprobs_are_fatal and isinstance(request, dict):
            if request.get("logprobs") is not None and request["logprobs"] is not False:  # 0 asks for some too
                return logprobs_refusal("logprobs")
            return next(
                (logprobs_refusal(name) for name in ("top_logprobs", "prompt_logprobs") if request.get(name)), None
            )
        return None


def stop_if_unfixed(mode: str, routes: Sequence[str]) -> None:
    if routes and mode == "exit":
        raise SystemExit(f"trtllm-harmony: {_unfixed(routes)} Not starting, as --harmony-unfixed exit asks. {_REMEDY}")


def _unfixed(routes: Sequence[str]) -> str:
    return f"Speculative decoding is on for gpt-oss, and the fix is not in place on {', '.join(routes)}."


def logprobs_refusal(field: str) -> BadRequest:
    problem = "cannot be given with this kind of speculative decoding. Leave it out, or serve without speculation."
    return BadRequest(field, problem, code="unsupported_parameter")


def _carries_tools(request: Any) -> bool:
    """At any depth, as in a batch."""
    nodes = [request]
    while nodes:
        node = nodes.pop()
        if isinstance(node, dict) and (node.get("tools") or node.get("functions")):
            return True
        nodes += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return False
