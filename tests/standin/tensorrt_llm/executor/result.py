import asyncio
from dataclasses import dataclass, field

from tensorrt_llm import ERA, IS_LATE
from tensorrt_llm.executor.utils import RequestError

RETURN = 200002


@dataclass(slots=True)
class CompletionOutput:
    index: int
    token_ids: list = field(default_factory=list)
    token_ids_diff: list = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | None = None
    disaggregated_params: object = None
    _postprocess_result: object = None


class GenerationResultBase:
    def __init__(self, request_id, params):
        self.id, self.sampling_params, self._done, self.cached_tokens = request_id, params, False, 0
        self.outputs = [CompletionOutput(index) for index in range(params.n)]

    def take(self, tokens, finish, cached_tokens, step):
        self._done, self.cached_tokens, self.decoding_iter = finish is not None, cached_tokens, step
        for output in self.outputs:
            new, output.finish_reason = list(tokens), finish
            # <|return|> is the end id, which era A strips without a trace and B keeps; later it is a stop word too.
            if finish == "stop" and (new[-1] != RETURN or IS_LATE):
                output.stop_reason = new[-1] if self.sampling_params.include_stop_str_in_output else new.pop()
            elif finish == "stop" and ERA == "A":
                new.pop()
            output.token_ids += new
            output.token_ids_diff = new


class RequestOutput(GenerationResultBase):
    def __init__(self, request_id, params, prompt):
        super().__init__(request_id, params)
        self.request_id, self.prompt_token_ids, self.queue, self.aborted = request_id, prompt, asyncio.Queue(), False
        if IS_LATE:
            self.error = None

    @property
    def finished(self):
        return self._done

    def abort(self):
        self.aborted = True

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self._done:
            raise StopAsyncIteration
        match await self.queue.get():
            case ("tokens", *news):
                self.take(*news)
            case ("processed", CompletionOutput() as output, done):
                self.outputs[0], self._done = output, done
            case ("processed", processed, done):
                self.outputs[0]._postprocess_result, self._done = processed, done
            case ("error", message) if ERA == "C":  # as when the executor is gone, and nobody is left to raise
                self.error, self._done = message, True
            case (_, message):
                if IS_LATE:
                    self.error, self._done = message, True
                raise RequestError(message)
        return self

    async def aresult(self):
        async for _ in self:
            pass
        return self
