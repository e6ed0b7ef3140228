from dataclasses import dataclass
from typing import NamedTuple

from tensorrt_llm.executor.result import GenerationResultBase

_records = {}


@dataclass(kw_only=True)
class PostprocArgs:
    num_prompt_tokens: int | None = None
    tools: list | None = None
    tool_choice: object = None


@dataclass(kw_only=True)
class PostprocParams:
    post_processor: object
    postproc_args: PostprocArgs


class ErrorResponse(NamedTuple):
    client_id: int
    error_msg: str
    request_id: int


class PostprocWorker:
    """Only the shape that a hook looks for."""

    def _mainloop(self):
        raise NotImplementedError


def handle(request_id, sampling_params, postproc_params, tokens, finish, cached_tokens, step):
    """Runs in a fresh interpreter, which keeps the parameters that came with a request's first response."""
    record, params = _records.setdefault(
        request_id, (GenerationResultBase(request_id, sampling_params), postproc_params)
    )
    record.take(tokens, finish, cached_tokens, step)
    if finish:
        del _records[request_id]
    return params.post_processor(record, params.postproc_args) if params else record.outputs[0]
