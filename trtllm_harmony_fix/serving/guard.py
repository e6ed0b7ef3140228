"""Judges the requests that upstream answers for gpt-oss: none may lose a call in silence, or stop the engine."""

import asyncio
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..api.body import compact, load_json, validated
from ..api.errors import BadRequest, unsupported
from ..turn.schemas import GrammarChecker
from .admission import ON_UPSTREAMS_ROUTES, check_constraints
from .asgi import RESPONSES
from .backend import KV_CACHE
from .completions import COMPLETIONS, Encode, check_limits, max_tokens_within
from .facts import EngineFacts
from .formats import check_grammar, grammars_for_upstream
from .safe_values import SafeValues, check_sequences

logger = logging.getLogger(__name__)
_REMEDY = "See /harmony/status for the hooks that are not in place. --harmony-unfixed warn serves such requests anyway."
_NOT_JSON = re.compile(rb"[\x80-\x8f\xde\xdf]")  # how a map begins in msgpack


@dataclass(frozen=True)
class Guard:
    """Judges every request that the service does not answer, so no list of upstream's routes is needed."""

    mode: str = "auto"
    speculation: bool = False
    facts: EngineFacts | None = None  # None for another model, which is not guarded
    unfixed_routes: Sequence[str] = ()  # routes that we should answer, but must leave to upstream
    encode: Encode | None = None  # None unless the vocabulary is loaded
    grammars: GrammarChecker = field(default_factory=GrammarChecker)

    @property
    def rejects_tools(self) -> bool:
        return self.facts is not None and (self.mode == "reject" or (self.speculation and self.mode != "warn"))

    def to_json(self) -> dict[str, Any]:
        return {
            "mode": self.mode,
            "speculation": self.speculation,
            "unfixed_routes": list(self.unfixed_routes),
            "rejects_tools": bool(self.unfixed_routes) and self.rejects_tools,
            "rejects_tools_elsewhere": self.rejects_tools,
        }

    def announce(self) -> None:
        if not self.unfixed_routes:
            return
        if self.speculation and (refusal := refusal_if_unfixed(self.mode, self.unfixed_routes)):
            raise SystemExit(f"trtllm-harmony: {refusal}")
        problem = f"The fix is not in place on {', '.join(self.unfixed_routes)}."
        if self.rejects_tools:
            logger.warning("%s Requests with tools there get HTTP 400, speculation_fix_missing. %s", problem, _REMEDY)
        else:
            logger.warning("%s Tool calls there can be lost in silence, as on stock TensorRT-LLM.", problem)

    async def passed_on(self, path: str, raw: bytes) -> bytes:
        """Returns the body to give upstream, corrected if necessary.

        Raises BadRequest or PromptTooLong to refuse it.
        """
        assert self.facts
        body, raw = await asyncio.to_thread(self._judged, path, raw)
        if backend := self.facts.grammar_backend:
            for name, given in grammars_for_upstream(body):
                await check_grammar(name, given, backend, self.grammars)
        return raw

    def _judged(self, path: str, raw: bytes) -> tuple[dict[str, Any], bytes]:
        assert self.facts
        if path == COMPLETIONS and not is_msgpack(raw):
            check_limits(raw)
        body, write = _read(raw)
        if self.rejects_tools and not path.endswith("/count_tokens") and _carries_tools(body):
            problem = f"cannot be served: this route can lose gpt-oss tool calls in silence. {_REMEDY}"
            raise BadRequest("tools", problem, code="speculation_fix_missing")
        if path == RESPONSES and self.facts.responses_route_is_fatal:
            raise unsupported(
                None,
                "TensorRT-LLM's own /v1/responses asks for log probabilities, which under this speculation fails "
                "every running request. Leave our route in place, or serve without speculation.",
            )
        if not (write and isinstance(body, dict)):
            return {}, raw
        # `logprobs: 0` asks for log probabilities too.
        asks_for_logprobs = body.get("logprobs") is not None and body["logprobs"] is not False
        check_constraints(body | {"logprobs": asks_for_logprobs}, ON_UPSTREAMS_ROUTES, self.facts)
        check_sequences(values := validated(SafeValues, body), self.facts)
        mended = dict(body)
        if body.get("logit_bias") == {}:  # upstream would build a bias even for an empty one
            del mended["logit_bias"]
        if "" in values.stop:  # an empty stop string would end the engine's loop
            mended["stop"] = list(filter(None, values.stop))
        if path == COMPLETIONS and self.encode and (context := self.facts.context) and context.setting == KV_CACHE:
            mended["max_tokens"] = max_tokens_within(context, body, self.encode)
        return mended, raw if mended == body else write(mended)


def refusal_if_unfixed(mode: str, routes: Sequence[str]) -> str | None:
    if not (routes and mode == "exit"):
        return None
    problem = f"Speculative decoding is on for gpt-oss, and the fix is not in place on {', '.join(routes)}."
    return f"{problem} Not starting, as --harmony-unfixed exit asks."


def is_msgpack(raw: bytes) -> bool:
    """Whether the body is in msgpack, which the disaggregated front end of later releases sends."""
    return bool(_NOT_JSON.match(raw))


def _read(raw: bytes) -> tuple[Any, Callable[[Any], bytes] | None]:
    """The parsed body, and a function that writes a body in the same encoding. Both are None if it is bad JSON."""
    if is_msgpack(raw):
        try:
            from msgspec import msgpack  # every release that takes msgpack has it

            return msgpack.decode(raw), msgpack.encode
        except Exception as error:
            raise BadRequest(None, f"The body could not be read as msgpack: {error}", code="invalid_json") from error
    try:
        return load_json(raw), lambda body: compact(body).encode()
    except (ValueError, RecursionError):
        return None, None  # the route will refuse it


def _carries_tools(request: Any) -> bool:
    """Whether the body offers tools at any depth, since a batch nests its requests."""
    nodes = [request]
    while nodes:
        node = nodes.pop()
        if isinstance(node, dict) and (node.get("tools") or node.get("functions")):
            return True
        nodes += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return False
