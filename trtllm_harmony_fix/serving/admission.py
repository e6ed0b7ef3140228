"""Decides what happens to a request's field that this engine cannot honour.

A constraint is a field that the client's code relies on, such as `logit_bias`, so the request is refused. A preference,
such as `temperature`, is not needed for a right reply, so the request is served and a header names the ignored field.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..api.constraints import is_neutral
from ..api.errors import unsupported
from ..api.request import Request
from .facts import EngineFacts

IGNORED_HEADER = "x-trtllm-harmony-ignored"
# Each preference, with its neutral value.
PREFERENCES = {
    **{"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "seed": None, "min_tokens": 0},
    **{"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1},
}
_WHEN_GREEDY = {"temperature": 0, "top_k": 1}


class _Constraint(NamedTuple):
    problem: str  # the error message, which follows the field's name
    is_honoured: Callable[[EngineFacts], bool] = lambda facts: False


_LOGPROBS = _Constraint("cannot be honoured: this route returns no log probabilities. Leave it out.")
_NOT_DONE = _Constraint("is not supported by this server. Leave it out.")
_ON_EVERY_ROUTE = {
    "logit_bias": _Constraint(
        "cannot be applied by this engine. Leave it out, or use a later release without speculation.",
        lambda facts: facts.sampling.takes_logit_bias,
    ),
    "lora_request": _Constraint("needs a server that was started with lora_config.", lambda facts: facts.has_lora),
    "disaggregated_params": _Constraint(
        "needs a server that was started with cache_transceiver_config.", lambda facts: facts.can_hand_over
    ),
}
CONSTRAINTS = {
    **_ON_EVERY_ROUTE,
    **dict.fromkeys(["logprobs", "top_logprobs", "prompt_logprobs", "n_probs"], _LOGPROBS),
    **dict.fromkeys(["return_context_logits", "return_generation_logits", "audio"], _NOT_DONE),
    **dict.fromkeys(["bad_words", "allowed_token_ids", "logits_processors"], _NOT_DONE),
    "background": _Constraint("is not supported: a response runs only while its request is open. Use `stream`."),
}
_WITHOUT_ONE_MODEL = _Constraint(
    "cannot be given with this kind of speculative decoding. Leave it out, or serve without speculation.",
    lambda facts: not facts.is_one_model,
)
ON_UPSTREAMS_ROUTES = _ON_EVERY_ROUTE | dict.fromkeys(
    ["logprobs", "top_logprobs", "prompt_logprobs", "return_context_logits", "return_generation_logits"],
    _WITHOUT_ONE_MODEL,
)


def check_constraints(fields: Mapping[str, Any], table: Mapping[str, _Constraint], facts: EngineFacts) -> None:
    for name, constraint in table.items():
        if name in fields and not _asks_for_nothing(name, fields[name]) and not constraint.is_honoured(facts):
            raise unsupported(name, constraint.problem)


def admit(request: Request, facts: EngineFacts) -> list[str]:
    """Returns the names of the request's preferences that will have no effect.

    Raises BadRequest for a constraint that the engine cannot honour.
    """
    asked = {**request.other_fields, **request.sampling}
    if request.logprobs_field:
        raise unsupported(request.logprobs_field, _LOGPROBS.problem)
    check_constraints(asked, CONSTRAINTS, facts)
    if request.grammar and not facts.has_xgrammar:
        problem = "needs xgrammar. Start the server with guided_decoding_backend: xgrammar, or ask for JSON."
        raise unsupported(request.format_field, problem)
    if request.grammar and request.options.prefill:
        raise unsupported(request.format_field, "cannot be enforced on an answer that the request has begun.")
    used = values_in_force(facts)
    return [name for name in used if asked.get(name) not in (None, used[name], PREFERENCES[name])]


def values_in_force(facts: EngineFacts) -> dict[str, Any]:
    """The values that the engine really uses for the preferences that it does not read from a request."""
    values = PREFERENCES | (_WHEN_GREEDY if facts.sampling.is_greedy else {})
    return {name: value for name, value in values.items() if name not in facts.sampling.applied}


def _asks_for_nothing(name: str, value: Any) -> bool:
    if name == "disaggregated_params" and isinstance(value, dict) and value:
        # The engine would use `disagg_request_id` as the request's id, even if another client's request has that id.
        return value.get("request_type") == "context_and_generation" and not value.get("disagg_request_id")
    return is_neutral(value)
