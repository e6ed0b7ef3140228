"""The C++ enums, and the C++ classes that only hold values."""

import datetime
import enum
import time
from types import SimpleNamespace

FinishReason = enum.Enum("FinishReason", "NOT_FINISHED END_ID STOP_WORDS LENGTH TIMED_OUT CANCELLED", start=0)
GuideType = enum.Enum("GuideType", "JSON JSON_SCHEMA REGEX EBNF_GRAMMAR STRUCTURAL_TAG")
_ROLES = ("CONTEXT_AND_GENERATION", "CONTEXT_ONLY", "GENERATION_ONLY")
RequestType = enum.Enum("RequestType", [f"REQUEST_TYPE_{role}" for role in _ROLES])
LlmRequestType = enum.Enum("LlmRequestType", [f"LLMREQUEST_TYPE_{role}" for role in _ROLES])


class LlmRequestState(enum.Enum):
    """The scheduler compares these numbers."""

    UNKNOWN = 0
    ENCODER_INIT = 1
    DISAGG_CONTEXT_WAIT_SCHEDULER = 7
    DISAGG_GENERATION_INIT = 8
    DISAGG_GENERATION_TRANS_IN_PROGRESS = 9
    CONTEXT_INIT = 10
    DISAGG_CONTEXT_INIT_AND_TRANS = 11
    DISAGG_GENERATION_TRANS_COMPLETE = 12
    GENERATION_IN_PROGRESS = 13
    GENERATION_TO_COMPLETE = 14
    GENERATION_COMPLETE = 20
    DISAGG_CONTEXT_TRANS_IN_PROGRESS = 21
    DISAGG_CONTEXT_COMPLETE = 22
    DISAGG_TRANS_ERROR = -1


def steady_clock_now():
    return datetime.timedelta(seconds=time.monotonic())


class Record(SimpleNamespace):
    """Holds its keyword arguments. Whatever was not given is None."""

    def __getattr__(self, name):
        if name.startswith(("_", "py_")):
            raise AttributeError(name)


class Request(Record):
    def __init__(self, input_token_ids=None, type=RequestType.REQUEST_TYPE_CONTEXT_AND_GENERATION, **more):
        super().__init__(input_token_ids=input_token_ids, request_type=type, **more)
        if input_token_ids is None:  # it is being unpickled
            return
        if not all(-(2**31) <= token < 2**31 for token in input_token_ids):
            raise TypeError("__init__(): incompatible function arguments")
        if not (input_token_ids and 0 < self.max_tokens < 2**31):
            raise RuntimeError("Assertion failed: mMaxNewTokens > 0")


# Upstream passes on only those fields of a config that dir() of its class shows.
class OutputConfig(Record):
    return_context_logits = return_generation_logits = return_perf_metrics = return_log_probs = False
    exclude_input_from_output, additional_model_outputs = True, None


class ExecutorSamplingConfig(Record):
    beam_width = 1
    top_k = top_p = temperature = seed = min_tokens = min_p = num_return_sequences = None
    repetition_penalty = presence_penalty = frequency_penalty = None


class _Watched(list):
    """A list of one sampling value, which notes that the engine has taken the value out."""

    was_read = False

    def __getitem__(self, index):
        self.was_read = True
        return super().__getitem__(index)

    def __iter__(self):
        self.was_read = True
        return super().__iter__()


class SamplingConfig(Record):
    """The engine's own config, which has a list for each value and other names for two."""

    _NAMES = (
        *((name, name) for name in ("temperature", "top_p", "top_k", "min_p")),
        *((f"{kind}_penalty",) * 2 for kind in ("presence", "frequency", "repetition")),
        ("random_seed", "seed"),
        ("min_length", "min_tokens"),
    )

    def __init__(self, given=None):
        if given:
            self.beam_width, self.num_return_sequences = given.beam_width, given.num_return_sequences
            for own, public in self._NAMES:
                if (value := getattr(given, public)) is not None:
                    setattr(self, own, _Watched([value]))

    def values_read(self) -> list[str]:
        return [public for own, public in self._NAMES if getattr(getattr(self, own), "was_read", False)]


class GuidedDecodingParams:
    GuideType = GuideType
    was_read = False

    def __init__(self, guide_type, guide=None):
        self._guide_type, self.guide = guide_type, guide

    @property
    def guide_type(self):
        self.was_read = True
        return self._guide_type


class GuidedDecodingConfig(Record):
    GuidedDecodingBackend = enum.Enum("GuidedDecodingBackend", "XGRAMMAR LLGUIDANCE")


class ContextPhaseParams:
    """What a server that has read a prompt hands to the one that generates."""

    def __init__(self, first_gen_tokens, req_id, opaque_state=None, draft_tokens=None, ctx_dp_rank=None, endpoint=None):
        if not (isinstance(first_gen_tokens, list) and isinstance(req_id, int)):
            raise TypeError("__init__(): incompatible function arguments")
        self.first_gen_tokens, self.req_id, self.opaque_state = first_gen_tokens, req_id, opaque_state
        self.draft_tokens, self.ctx_dp_rank, self.disagg_info_endpoint = draft_tokens, ctx_dp_rank, endpoint


class ReqIdsSet(set):
    insert, erase = set.add, set.discard
