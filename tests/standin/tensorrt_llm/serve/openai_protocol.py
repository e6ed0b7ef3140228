import json
import uuid
from typing import Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from tensorrt_llm import ERA
from tensorrt_llm.sampling_params import GuidedDecodingParams, SamplingParams

ANSWER_HEADER = "<|start|>assistant<|channel|>final<|message|>"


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


class ChatCompletionRequest(Closed):
    model: str
    messages: list[dict]
    max_completion_tokens: int | None = Field(
        None, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    n: int = 1
    best_of: int | None = None
    seed: int | None = None
    temperature: float | None = None
    stop: str | list[str] | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    tools: list[ChatTool] | None = None
    tool_choice: Literal["none", "auto"] | dict | None = "auto"
    response_format: dict | None = None
    reasoning_effort: Literal["low", "medium", "high"] | None = "low"
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    lora_request: dict | None = None
    disaggregated_params: DisaggregatedParams | None = None

    def to_sampling_params(self):
        shared = ("n", "best_of", "seed", "temperature", "stop", "include_stop_str_in_output", "ignore_eos")
        return SamplingParams(
            max_tokens=self.max_completion_tokens,
            guided_decoding=grammar(self.response_format),
            **{name: getattr(self, name) for name in shared},
        )


class CompletionRequest(Closed):
    model: str
    prompt: str | list[int]
    max_tokens: int | None = None
    temperature: float | None = None
    detokenize: bool = True
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False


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
    tools: list[dict] = []
    request_id: str = Field(default_factory=lambda: f"resp_{uuid.uuid4().hex}")


def grammar(response_format):
    if not response_format or response_format["type"] == "text":
        return None
    schema = response_format.get("json_schema") or {"type": "object"}  # the wrapper, where the schema belongs
    if ERA == "A":
        return GuidedDecodingParams(json=schema)
    tag = {"begin": ANSWER_HEADER, "content": {"type": "json_schema", "json_schema": schema}, "end": ""}
    wrapped = {"type": "triggered_tags", "triggers": [ANSWER_HEADER], "tags": [tag], "stop_after_first": True}
    return GuidedDecodingParams(structural_tag=json.dumps({"type": "structural_tag", "format": wrapped}))
