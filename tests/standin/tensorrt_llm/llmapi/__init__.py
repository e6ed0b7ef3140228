from dataclasses import dataclass

from tensorrt_llm.sampling_params import SamplingParams

__all__ = ["ConversationParams", "DisaggregatedParams", "SamplingParams", "SchedulingParams"]


@dataclass(slots=True, kw_only=True)
class DisaggregatedParams:
    request_type: str
    first_gen_tokens: list | None = None
    ctx_request_id: int | None = None
    opaque_state: bytes | None = None


@dataclass(slots=True, kw_only=True)
class SchedulingParams:
    agent_hierarchy: dict | None = None


@dataclass(slots=True, kw_only=True)
class ConversationParams:
    conversation_id: str
