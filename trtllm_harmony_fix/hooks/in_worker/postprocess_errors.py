"""Hook `postprocess-errors`: in a postprocess worker, a request's error fails that request alone.

Upstream's loop in that worker ends at the first exception, and no request is answered again. So this hook runs the loop
afresh for each response. The postprocess workers are forked from the first rank, and inherit this patch.
"""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

from ...trtllm.lookup import find, locate
from ..patcher import Function, Patcher

logger = logging.getLogger(__name__)


def install(patcher: Patcher) -> None:
    error_response = find("error_response")

    @patcher.wrap(*locate("postprocess_loop"))
    def loop(original: Function, self: Any) -> Any:
        isolation = patcher.guarded(_Isolation, original, self, error_response)
        return isolation.batches() if isolation else original(self)


class _Isolation:
    """Takes the place of the worker's input pipe, and feeds upstream's loop one response at a time."""

    def __init__(self, loop: Function, worker: Any, error_response: type) -> None:
        self._loop, self._worker, self._error_response = loop, worker, error_response
        self._records, self._pipe = worker._records, worker._pull_pipe
        self._input: Any = None
        self._failed: set[int] = set()  # failed requests for which the engine still sends responses
        worker._pull_pipe = self

    async def get_async(self) -> Any:
        return self._input

    async def batches(self) -> AsyncIterator[list[Any] | None]:
        """Yields the outputs for each batch of responses.

        Like upstream's loop, it yields None and ends on receiving None.
        """
        while True:
            received, outputs = await self._pipe.get_async(), []
            inputs = received if isinstance(received, list) else [received]
            for self._input in filter(None, inputs):
                outputs += await self._outputs(self._input.rsp)
            if outputs:
                yield outputs
            if not all(inputs):
                yield None
                return

    async def _outputs(self, response: Any) -> list[Any]:
        client_id, is_error = response.client_id, isinstance(response, self._error_response)
        is_last = is_error or response.result.is_final
        if client_id in self._failed:
            if is_last:
                self._failed.remove(client_id)
            return []
        if not is_error:
            try:
                async with contextlib.aclosing(self._loop(self._worker)) as batches:
                    return list(await anext(batches))
            except Exception as error:
                logger.exception("Postprocessing failed for engine request %s, which gets an error.", client_id)
                response = self._error_response(client_id, str(error) or repr(error), client_id)
        self._records.pop(client_id, None)
        if not is_last:
            self._failed.add(client_id)
        return [response]
