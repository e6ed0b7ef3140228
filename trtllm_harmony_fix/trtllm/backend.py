"""TensorRT-LLM as the service's backend: its limits, and a Request in the terms of its own request class."""

import array
import base64
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.types import Scope

from ..api.body import validated
from ..api.chat_request import MAX_CHOICES
from ..api.constraints import is_neutral
from ..api.errors import BadRequest
from ..api.request import Request
from ..harmony.tokens import CALL, RETURN, VOCABULARY_SIZE
from ..serving.access import CURRENT_OWNER, owner_of
from ..serving.admission import CONSTRAINTS, PREFERENCES, admit, values_in_force
from ..serving.backend import PromptLimit
from ..serving.facts import EngineFacts
from ..serving.health import EngineHealth
from ..serving.safe_values import SafeValues, check_sequences
from . import draftless, grammar
from .attempts import EngineCall
from .facts import tokenizer_size
from .job import EngineJob
from .lookup import DoesNotFit, Upstream
from .refusals import refusal_of
from .steps import take_step
from .vocabulary import upstream_vocabulary

# Fields of upstream's request class that are never copied from the client's body. We handle them ourselves.
_NEVER_PASSED_ON = frozenset(
    {"messages", "n", "response_format", "stop", "stream_options", "tools", "tool_choice", "reasoning_effort"}
    | {"max_completion_tokens", "thinking_token_budget", "logprobs", "top_logprobs", "prompt_logprobs"}
)


class EngineBackend:
    def __init__(
        self, upstream: Upstream, facts: EngineFacts, health: EngineHealth, needs_salt: Callable[[], bool]
    ) -> None:
        if not upstream.uses_harmony:
            raise DoesNotFit("the server does not use Harmony for this model")
        if problem := upstream.incompatibility("llm", "request_class"):
            raise DoesNotFit(problem)
        self.model = str(upstream.model or "")
        self.vocabulary = upstream_vocabulary()
        self.known_fields = frozenset(upstream.request_class.model_fields) - _NEVER_PASSED_ON
        self._upstream, self._facts, self._health, self._needs_salt = upstream, facts, health, needs_salt
        self._has_workers = bool(upstream.llm.args.num_postprocess_workers)
        self._takes = inspect.signature(upstream.llm.generate_async).parameters
        self._draft_length = facts.speculation.draft_length if facts.speculation and facts.is_one_model else None
        has_grammar = upstream.grammar_class and facts.has_xgrammar
        self._call_grammar = functools.partial(grammar.for_call, upstream.grammar_class) if has_grammar else None
        self._values_in_force = values_in_force(facts)
        self._size = tokenizer_size(upstream)
        options = {"vocab_size": self._size, "reasoning_parser": "gpt_oss"}
        accepted = inspect.signature(upstream.request_class.to_sampling_params).parameters
        self._sampling_options = {name: value for name, value in options.items() if name in accepted}

    def prompt_limit(self, request: Request) -> PromptLimit | None:
        return self._facts.prompt_limit(is_prefilled=_role(request.other_fields) == "generation_only")

    def job(self, request: Request, scope: Scope) -> EngineJob:
        ignored = admit(request, self._facts)
        is_draftless = not request.speculation and self._needs_salt()
        speculates = bool(self._facts.speculation) and not is_draftless
        http, upstream_request = HttpRequest(scope), self._upstream_request(request, ignored)
        try:
            params = upstream_request.to_sampling_params(**self._sampling_options)
            arguments = self._arguments(upstream_request, http)
        except ValueError as error:
            raise refusal_of(str(error)) from error
        values = validated(SafeValues, vars(upstream_request))
        ranks_choices = values.use_beam_search or values.best_of > values.n
        if shares_request := ranks_choices or ("disaggregated_params" in arguments and values.n > 1):
            check_sequences(values, self._facts)
        params.stop_token_ids = list(dict.fromkeys([*(params.stop_token_ids or ()), RETURN, CALL]))
        params.detokenize = False
        call = EngineCall(
            functools.partial(self._generate, owner_of(scope), is_draftless),
            _given_prompt(upstream_request),
            params,
            arguments,
            health=self._health,
            shares_request=shares_request,
            has_own_grammar=request.grammar is not None,
            call_grammar=self._call_grammar,
            prompt_limit=self.prompt_limit(request),
            max_seq_len=self._facts.context.tokens if self._facts.context else None,
            speculates=speculates,
            draft_length=self._draft_length if speculates else None,
            # A kernel that may be defective leaves wrong keys and values in the cache.
            salts_after_damage=speculates and "cache_salt" in self._takes and not self._facts.kernel_is_right,
            postproc=functools.partial(_postproc, self._upstream) if self._has_workers else None,
        )
        options = dataclasses.replace(
            request.options, has_grammar=self._call_grammar is not None, ignore_eos=upstream_request.ignore_eos
        )
        if options.answer_format and self._facts.grammar_backend:
            # With a grammar backend, clients expect the whole schema to hold. The engine enforces at most an outline of
            # it, so we check the finished answer strictly.
            whole = dataclasses.replace(options.answer_format, strict=True)
            options = dataclasses.replace(options, answer_format=whole)
        request = dataclasses.replace(request, options=options)
        return EngineJob(self._upstream, call, request, http, self.vocabulary, ignored, self._values_in_force)

    def _generate(self, owner: str, is_draftless: bool, **arguments: Any) -> Any:
        CURRENT_OWNER.set(owner)
        draftless.IS_DRAFTLESS.set(is_draftless)
        return self._upstream.llm.generate_async(**arguments)

    def _upstream_request(self, request: Request, ignored: Iterable[str]) -> Any:
        """Builds upstream's own request object, with the sampling fields but not the conversation.

        Going through upstream's class keeps the fields that a later release adds working.
        """
        fields = {name: value for name, value in request.other_fields.items() if name in self.known_fields}
        fields = {name: value for name, value in fields.items() if name not in CONSTRAINTS or not is_neutral(value)}
        if not self._upstream.trusts_kv_hints:
            fields.pop("kv_hints", None)
        fields |= {**request.sampling, "n": request.choices, "model": self.model}
        if (wanted := request.options.answer_format) and self._facts.has_xgrammar:
            fields["response_format"] = grammar.for_answer(wanted.schema)
        elif request.grammar:
            fields["response_format"] = request.grammar
        upstream_request = validated(
            self._upstream.request_class, fields | {"messages": [{"role": "user", "content": ""}]}
        )
        for name in fields:
            if problem := self._problem_with(name, getattr(upstream_request, name, None)):
                raise BadRequest(name, problem)
        # A field that the reply calls ignored is not sent, so it cannot act, and no release can refuse it.
        neutral = {name: PREFERENCES[name] for name in ignored}
        return upstream_request.model_copy(update=neutral) if neutral else upstream_request

    def _problem_with(self, name: str, value: Any) -> str | None:
        """What is wrong with a value that upstream's request class accepted, or None.

        The check is made here because, with postprocess workers, a refusal by the worker can hang other requests.
        """
        numbers = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        if any(isinstance(number, float) and not math.isfinite(number) for number in numbers):
            return "must be finite."
        if name.endswith("token_ids") and not all(0 <= token < VOCABULARY_SIZE for token in numbers):
            return f"must hold token ids from 0 to {VOCABULARY_SIZE - 1}."
        if name == "logit_bias" and not all(key.isdecimal() and float(key) < self._size for key in value):
            return f"must have token ids from 0 to {self._size - 1} as its keys."
        least, most = {"best_of": (1, MAX_CHOICES), "min_tokens": (0, 2**31 - 1)}.get(name, (None, None))
        return f"must be from {least} to {most}." if most and not least <= value <= most else None

    def _arguments(self, upstream_request: Any, http: HttpRequest) -> dict[str, Any]:
        upstream = self._upstream
        if upstream.check_disaggregated:
            upstream.check_disaggregated(upstream_request, http)
        if upstream.resolve_conversation:
            upstream.resolve_conversation(upstream_request, http.headers)
        arguments = {
            name: getattr(upstream_request, name, None)
            for name in ("lora_request", "cache_salt", "priority", "kv_hints")
        }
        for name, convert in (
            ("disaggregated_params", upstream.to_engine_disaggregated),
            ("conversation_params", upstream.to_engine_conversation),
        ):
            arguments[name] = convert(given) if convert and (given := getattr(upstream_request, name, None)) else None
        if upstream.scheduling_params:
            arguments["scheduling_params"] = upstream.scheduling_params(upstream_request, http)
        elif hierarchy := getattr(upstream_request, "agent_hierarchy", None):
            arguments["scheduling_params"] = upstream.scheduling_class(agent_hierarchy=hierarchy)
        if upstream.trace_headers:
            arguments["trace_headers"] = upstream.trace_headers(http.headers) or None
        return {name: value for name, value in arguments.items() if value is not None and name in self._takes}


def _given_prompt(upstream_request: Any) -> list[int]:
    """A disaggregated front end sends the tokens that were prefilled, and may leave the conversation out."""
    if not (packed := getattr(upstream_request, "prompt_token_ids_b64", None)):
        return getattr(upstream_request, "prompt_token_ids", None) or []
    try:
        tokens = array.array("i", base64.b64decode(packed, validate=True)).tolist()
    except ValueError:
        tokens = []
    if not (tokens and min(tokens) >= 0 and max(tokens) < VOCABULARY_SIZE):
        raise BadRequest("prompt_token_ids_b64", "must be token ids, as 32-bit integers in base64.")
    return tokens


def _role(fields: Mapping[str, Any]) -> Any:
    given = fields.get("disaggregated_params")
    return given.get("request_type") if isinstance(given, dict) else None


def _postproc(upstream: Upstream) -> Any:
    return upstream.postproc_params(post_processor=take_step, postproc_args=upstream.postproc_args())
