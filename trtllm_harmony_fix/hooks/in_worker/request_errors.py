"""Hook `request-errors`: in the engine's worker, a request's error fails that request alone, and only once.

It repairs three faults. Upstream's worker exits on any unexpected error while it submits a request. A request with
several choices gets an error for each, and the second error ends the thread that delivers every request's tokens. And
the RPC worker sends no error response for a request that it has refused.
"""

from typing import Any

from ...trtllm.lookup import Upstream, find, locate
from ..patcher import Function, Patcher


def install(patcher: Patcher) -> None:
    request_error = find("request_error")

    @patcher.wrap(*locate("enqueue_request"))
    def enqueue_request(original: Function, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except request_error:
            raise
        except Exception as error:
            raise request_error(str(error) or repr(error)) from error

    @patcher.wrap(*locate("filter_response"))
    def filter_response(original: Function, *args: Any, **kwargs: Any) -> Any:
        return None if patcher.guarded(_is_for_ended_request, *args, **kwargs) else original(*args, **kwargs)

    if Upstream().rpc_submit:

        @patcher.wrap(*locate("rpc_submit"))
        def submit(original: Function, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(self, request, *args, **kwargs)
            except Exception as error:
                patcher.guarded(_send_rpc_error, self, request, error)
                raise


def _send_rpc_error(worker: Any, request: Any, error: Exception) -> None:
    worker._response_queue.put([find("error_response")(request.id, str(error) or repr(error), request.id)])
    worker._pop_result(request.id)


def _is_for_ended_request(worker: Any, response: Any) -> bool:
    """Whether the response is for a request that has already ended or failed.

    The worker forgets a failed request only after it has filtered a whole batch, so the first error is marked here.
    """
    if (result := worker._results.get(response.client_id)) is None or hasattr(result, "harmony_has_failed"):
        return True
    if response.has_error():
        result.harmony_has_failed = True
    return False
