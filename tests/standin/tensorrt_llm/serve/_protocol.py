"""The request models. `openai_protocol` gives them the names that they have in each era."""

import base64
import json
import uuid
from typing import Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from tensorrt_llm import ERA, IS_LATE, llmapi
from tensorrt_llm.executor.request import LoRARequest
from tensorrt_llm.sampling_params import GuidedDecodingParams, SamplingParams

ANSWER_HEADER = "<|start|>assistant<|channel|>final<|message|>"
PASSED_ON = (
    *("n", "best_of", "use_beam_search", "seed", "top_k", "min_p", "min_tokens", "stop", "stop_token_ids"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "include_stop_str_in_output", "ignore_eos"),
)


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Function(Closed):
    name: str
    description: str | None = None
    parameters: dict | None = None


class ChatTool(Closed):
    type: Literal["function"] = "function"
    function: Function


class StreamOptions(Closed):
    include_usage: bool = True
    continuous_usage_stats: bool = False


class DisaggregatedParams(Closed):
    request_type: str
    first_gen_tokens: list[int] | None = None
    ctx_request_id: int | None = None
    encoded_opaque_state: str | None = None


class ConversationParams(Closed):
    conversation_id: str


class ChatCompletionRequest(Closed):
    model: str
    messages: list[dict] = Field(min_length=int(IS_LATE))
    prompt_token_ids: list[int] | None = None
    max_completion_tokens: int | None = Field(
        None, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    min_tokens: int = 0
    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float | None = 0.0
    frequency_penalty: float | None = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[str, float] | None = None
    logprobs: bool | None = False
    top_logprobs: int | None = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = []
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    tools: list[ChatTool] | None = None
    tool_choice: Literal["none", "auto"] | dict | None = "auto"
    response_format: dict | None = None
    reasoning_effort: Literal["low", "medium", "high"] | None = "low"
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    user: str | None = None
    chat_template_kwargs: dict | None = None
    lora_request: LoRARequest | None = None
    disaggregated_params: DisaggregatedParams | None = None
    cache_salt: str | None = Field(None, pattern=r"\S")
    if IS_LATE:
        parallel_tool_calls: bool | None = None
        priority: float | None = Field(None, ge=0, le=1)
        conversation_params: ConversationParams | None = None
        agent_hierarchy: dict | None = None
        kv_hints: dict | None = None
        prompt_token_ids_b64: str | None = None

    if ERA == "A":

        def to_sampling_params(self, vocab_size=32000, gather_generation_logits=False, backend=None):
            return self._sampling_params(vocab_size, gather_generation_logits or backend == "pytorch", None)
    else:

        def to_sampling_params(
            self, vocab_size=32000, gather_generation_logits=False, reasoning_parser=None, backend=None
        ):
            return self._sampling_params(vocab_size, gather_generation_logits or backend == "pytorch", reasoning_parser)

    def _sampling_params(self, vocab_size, has_logprobs, reasoning_parser):
        if self.top_logprobs and not (self.logprobs and has_logprobs):
            raise ValueError("top_logprobs needs logprobs, and gather_generation_logits or the pytorch backend")
        if any(not 0 <= int(token) < vocab_size for token in self.logit_bias or ()):
            raise ValueError("logit_bias names a token outside the vocabulary")
        return SamplingParams(
            max_tokens=self.max_completion_tokens,
            temperature=1.0 if self.temperature is None else self.temperature,
            top_p=1.0 if self.top_p is None else self.top_p,
            logprobs=(self.top_logprobs or 1) if self.logprobs and has_logprobs else None,
            embedding_bias=None if self.logit_bias is None else range(vocab_size),  # only its length matters
            guided_decoding=grammar(self.response_format, reasoning_parser),
            **{name: getattr(self, name) for name in PASSED_ON},
        )


class CompletionRequest(Closed):
    model: str
    prompt: str | list[int]
    response_format: dict | None = None  # only the guard reads it
    max_tokens: int | None = None
    temperature: float | None = None
    logprobs: int | None = None
    logit_bias: dict[str, float] | None = None
    return_context_logits: bool = False
    disaggregated_params: DisaggregatedParams | None = None
    detokenize: bool = True
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False
    stream: bool = False  # the reply is whole all the same


class ResponsesRequest(Closed):
    model: str
    input: str | list[dict]
    instructions: str | None = None
    include: list[str] | None = None
    max_output_tokens: int | None = None
    metadata: dict | None = None
    parallel_tool_calls: bool | None = False
    previous_response_id: str | None = None
    reasoning: dict | None = None
    store: bool | None = True
    stream: bool | None = False
    temperature: float | None = None
    text: dict | None = None
    tool_choice: str | dict = "auto"
    top_logprobs: int | None = None if IS_LATE else 0
    tools: list[dict] = []
    request_id: str = Field(default_factory=lambda: f"resp_{uuid.uuid4().hex}")

    def to_sampling_params(self):
        guided = grammar((self.text or {}).get("format"), "gpt_oss")
        return SamplingParams(max_tokens=self.max_output_tokens, guided_decoding=guided, logprobs=self.top_logprobs)


def grammar(response_format, reasoning_parser):
    if not response_format or response_format["type"] == "text":
        return None
    if response_format["type"] == "structural_tag":
        return GuidedDecodingParams(structural_tag=json.dumps(response_format))
    if (kind := response_format["type"]) in ("regex", "ebnf") and response_format.get(kind) is None:
        raise ValueError(f"a format of type {kind} needs its {kind}")
    schema = response_format.get("json_schema") or {"type": "object"}  # the wrapper, where the schema belongs
    bare, content = {"json": schema}, {"type": "json_schema", "json_schema": schema}
    if response_format["type"] == "regex":
        bare, content = {"regex": response_format["regex"]}, {"type": "regex", "pattern": response_format["regex"]}
    if response_format["type"] == "ebnf":
        bare, content = {"grammar": response_format["ebnf"]}, {"type": "grammar", "grammar": response_format["ebnf"]}
    if ERA == "A" or reasoning_parser != "gpt_oss":
        return GuidedDecodingParams(**bare)
    tag = {"begin": ANSWER_HEADER, "content": content, "end": ""}
    wrapped = {"type": "triggered_tags", "triggers": [ANSWER_HEADER], "tags": [tag], "stop_after_first": True}
    return GuidedDecodingParams(structural_tag=json.dumps({"type": "structural_tag", "format": wrapped}))


def to_llm_disaggregated_params(params):
    return params and llmapi.DisaggregatedParams(
        **params.model_dump(exclude={"encoded_opaque_state"}),
        opaque_state=params.encoded_opaque_state and base64.b64decode(params.encoded_opaque_state),
    )


def to_llm_conversation_params(params):
    return params and llmapi.ConversationParams(conversation_id=params.conversation_id)
