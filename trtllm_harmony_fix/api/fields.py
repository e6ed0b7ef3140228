"""The fields that dialects share, under the names that other servers give them too."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, AliasChoices, BeforeValidator, ConfigDict, Field, StrictBool, StrictInt

from ..harmony.history import Entry
from ..harmony.prompt import Conversation, JsonFormat
from ..harmony.tools import MAX_NAME
from ..turn.options import TurnOptions
from .body import Array, BodyPart, validated
from .constraints import CONSTRAINT_FIELDS, formats_in
from .errors import BadRequest
from .history import ends_with_assistant_text, split_prefill, without_attribution
from .limits import MAX_ECHOED_FIELD, MAX_STOP_CHARACTERS, MAX_STOPS, too_large
from .request import Request
from .tools import Declarations, tool_set

BUDGET_FIELDS = ("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "reasoning_budget")
_EFFORTS: dict[str, str | None] = {
    **dict.fromkeys(["none", "minimal", "low"], "low"),
    "medium": "medium",
    **dict.fromkeys(["high", "xhigh", "max"], "high"),
    **dict.fromkeys(["auto", "default", ""]),
}
_GRAMMAR_TYPES = ("regex", "ebnf", "structural_tag")  # types of `response_format` that TensorRT-LLM adds to OpenAI's


def _effort(given: str) -> str | None:
    if given.lower() not in _EFFORTS:
        raise ValueError("must be none, minimal, low, medium, high, xhigh or max")
    return _EFFORTS[given.lower()]


def _limit(least: int) -> AfterValidator:
    def check(given: int) -> int | None:
        if given < least and given != -1:
            raise ValueError(f"must be {least} or more, or -1 for no limit")
        return None if given == -1 else given

    return AfterValidator(check)


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _short_stops(stops: list[str]) -> list[str]:
    if sum(map(len, stops)) > MAX_STOP_CHARACTERS:
        raise ValueError(f"must have no more than {MAX_STOP_CHARACTERS} characters in all")
    return stops


def _switch_as_effort(given: Any) -> Any:
    """Ollama's `think` is an effort, or true or false."""
    return {"True": "default", "False": "none"}.get(str(given), given)


Effort = Annotated[str | None, AfterValidator(_effort)]
TokenLimit = Annotated[int | None, _limit(1)]
Budget = Annotated[StrictInt | None, _limit(0)]
StopStrings = Annotated[
    Array[str], Field(max_length=MAX_STOPS), BeforeValidator(_as_list), AfterValidator(_short_stops)
]
Name = Annotated[str, Field(max_length=MAX_NAME)]
_Fraction = Annotated[float | None, Field(ge=0, le=1)]


class Sampling(BodyPart):
    temperature: Annotated[float | None, Field(ge=0)] = None
    top_p: _Fraction = None
    min_p: _Fraction = None
    top_k: Annotated[int | None, Field(lt=2**31), _limit(0)] = None
    seed: Annotated[int | None, Field(ge=-(2**63), lt=2**64)] = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, gt=0, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )


class Body(Sampling):
    """The fields that every API's body has. Unknown fields are kept, since they may be the engine's own."""

    model_config = ConfigDict(extra="allow")
    WITHOUT_EFFECT: ClassVar[frozenset[str]] = frozenset()

    model: Name = ""
    stream: bool = False
    speculation: StrictBool = True
    # The next three fields are only validated here. `hides_reasoning` reads them from the raw body.
    include_reasoning: StrictBool = True
    reasoning_format: str = ""
    disable_reasoning: StrictBool = False

    def to_request(self, conversation: Conversation, options: TurnOptions, **more: Any) -> Request:
        sampling = {name: value for name in Sampling.model_fields if (value := getattr(self, name)) is not None}
        if (seed := sampling.pop("seed", -1)) != -1:  # llama.cpp's clients send -1 for a random seed
            sampling["seed"] = seed % 2**64
        if isinstance(ids := (self.model_extra or {}).get("stop_token_ids"), list) and len(ids) > MAX_STOPS:
            raise too_large("stop_token_ids", f"has more than {MAX_STOPS} items.")
        other = {name: value for name, value in (self.model_extra or {}).items() if name not in self.WITHOUT_EFFECT}
        request = Request(
            self.model,
            dataclasses.replace(conversation, entries=without_attribution(conversation.entries)),
            options,
            sampling=sampling,
            other_fields={name: value for name, value in other.items() if name not in CONSTRAINT_FIELDS},
            speculation=self.speculation,
            **more,
        )
        for field, given in formats_in(other).items() if CONSTRAINT_FIELDS & other.keys() else ():
            request = _with_format(request, field, given)
        return request


def _with_format(request: Request, field: str, given: dict[str, Any]) -> Request:
    wanted, earlier = answer_format(given, field), request.options.answer_format
    # Clients of llama.cpp give a schema beside `json_object`, and some give the same one in two spellings.
    only_narrows = wanted and earlier and earlier.schema in ({"type": "object"}, wanted.schema)
    if (earlier and not only_narrows) or request.grammar:
        raise BadRequest(field, f"cannot be given with `{request.format_field}`. Give one of them.")
    return dataclasses.replace(
        request,
        conversation=dataclasses.replace(request.conversation, answer_format=wanted),
        options=dataclasses.replace(request.options, answer_format=wanted),
        grammar=None if wanted else given,
        format_field=field,
    )


class Reasoning(BodyPart):
    effort: Effort = None
    enabled: bool = True
    max_tokens: Budget = None
    summary: str | None = Field(default=None, validation_alias=AliasChoices("summary", "generate_summary"))


class _TemplateArguments(BodyPart):
    model_identity: str = ""
    reasoning_effort: Effort = None
    enable_thinking: bool = True
    thinking: Any = True


class _ThinkingSwitch(BodyPart):
    type: str = "enabled"
    budget_tokens: Budget = None


class _ResponseFormat(BodyPart):
    type: str = "text"
    name: Name = ""
    description: str = Field("", max_length=MAX_ECHOED_FIELD)
    strict: StrictBool = False
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    json_schema: dict[str, Any] | None = None


def answer_format(given: dict[str, Any] | None, within: str) -> JsonFormat | None:
    read = validated(_ResponseFormat, given or {}, within)
    if read.type == "text" or read.type in _GRAMMAR_TYPES:
        return None
    if read.type not in ("json", "json_schema", "json_object"):
        raise BadRequest(f"{within}.type", f"must be text, json_object, json_schema, {' or '.join(_GRAMMAR_TYPES)}.")
    # OpenAI's chat API wraps the schema with its name, Responses does not, and TensorRT-LLM also takes it bare.
    if (wrapper := read.json_schema) is not None:
        if "schema" not in wrapper and "name" not in wrapper:
            return JsonFormat(wrapper)
        read = validated(_ResponseFormat, {"schema": {}} | wrapper, f"{within}.json_schema")
    elif read.schema_ is None:
        if read.type != "json_object":
            raise BadRequest(within, "gives no schema.")
        return JsonFormat({"type": "object"})
    return JsonFormat(read.schema_ or {}, read.strict, read.name, read.description)


class OpenAIBody(Body):
    WITHOUT_EFFECT = frozenset(
        {"metadata", "prompt_cache_key", "prompt_cache_retention", "safety_identifier", "service_tier", "store", "user"}
    )

    tools: Array[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: StrictBool = True
    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    max_output_tokens: TokenLimit = Field(
        None, validation_alias=AliasChoices("max_output_tokens", "n_predict", "num_predict")
    )
    stop: StopStrings = []  # noqa: RUF012 (pydantic copies it)
    include_stop_str_in_output: bool = False
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0)] = 0
    reasoning: Reasoning = Reasoning()
    reasoning_effort: Effort = None
    chat_template_kwargs: _TemplateArguments = _TemplateArguments()
    thinking: _ThinkingSwitch = _ThinkingSwitch()
    enable_thinking: bool = True
    think: Annotated[Effort, BeforeValidator(_switch_as_effort)] = None
    thinking_token_budget: Budget = None
    reasoning_budget_tokens: Budget = None
    thinking_budget_tokens: Budget = None
    reasoning_budget: Budget = None

    def to_openai_request(
        self,
        entries: Sequence[Entry],
        declared: Declarations,
        given_format: dict[str, Any] | None,
        *,
        format_field: str,
        **more: Any,
    ) -> Request:
        prefill = ""
        if self.continue_final_message or not self.add_generation_prompt:
            if self.continue_final_message and not ends_with_assistant_text(entries):
                raise BadRequest("continue_final_message", "needs the last message to be text from the assistant.")
            entries, prefill = split_prefill(entries)
        tools = tool_set(declared, self.tool_choice, parallel=self.parallel_tool_calls)
        wanted = answer_format(given_format, format_field)
        options = TurnOptions(
            tools=tools,
            answer_format=wanted,
            stop=tuple(filter(None, self.stop)),
            include_stop=self.include_stop_str_in_output,
            max_tokens=self.max_completion_tokens or self.max_output_tokens or self.max_tokens,
            reasoning_budget=self._budget(),
            streamed=self.stream,
            prefill=prefill,
        )
        has_grammar = given_format is not None and given_format.get("type") in _GRAMMAR_TYPES
        identity = self.chat_template_kwargs.model_identity
        return self.to_request(
            Conversation(entries, declared.tools if tools else (), wanted, self.effort(), identity),
            options,
            format_field=format_field,
            grammar=given_format if has_grammar else None,
            hosted_tools=declared.hosted,
            logprobs_field="logprobs" if self.logprobs else "top_logprobs" if self.top_logprobs else None,
            mentions_tools=self.tools is not None or self.tool_choice not in (None, "auto"),
            **more,
        )

    def effort(self) -> str | None:
        template = self.chat_template_kwargs
        named = self.reasoning_effort or self.reasoning.effort or template.reasoning_effort or self.think
        switches = (self.reasoning.enabled, self.enable_thinking, template.enable_thinking, template.thinking)
        is_switched_off = not all(switches) or self.disable_reasoning or self.thinking.type == "disabled"
        return named or ("low" if is_switched_off else None)  # gpt-oss cannot turn reasoning off

    def _budget(self) -> int | None:
        budgets = {name: getattr(self, name) for name in BUDGET_FIELDS}
        budgets |= {"reasoning.max_tokens": self.reasoning.max_tokens, "thinking": self.thinking.budget_tokens}
        given = {name: budget for name, budget in budgets.items() if budget is not None}
        if len(set(given.values())) > 1:
            first, *others = given
            raise BadRequest(first, f"disagrees with `{'` and `'.join(others)}`. Give one of them.")
        return next(iter(given.values()), None)
