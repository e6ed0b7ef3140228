"""Watches the real engine for the journal. It changes nothing there, except to fail a request whose script says so."""

import functools
import sys
import time

from tensorrt_llm._torch.pyexecutor.py_executor import PyExecutor
from tensorrt_llm.executor.base_worker import BaseWorker
from tensorrt_llm.executor.request import GenerationRequest
from tensorrt_llm.executor.utils import RequestError

from cpu_rig import journal

# By the method that reports an error. After one in the forward pass or in sampling, the loop ends.
_FINISH_AFTER_ERROR_IN = {"_respond_if_invalid": "REFUSED", "_forward_step": "DIED", "_sample_async": "DIED"}


def _around(holder, name):
    """A decorator. Its function takes the original, and then the original's arguments."""

    def put_in_place(function):
        @functools.wraps(original := getattr(holder, name))
        def wrapper(*args, **kwargs):
            return function(original, *args, **kwargs)

        setattr(holder, name, wrapper)

    return put_in_place


def install() -> None:
    @_around(GenerationRequest, "__init__")
    def note_the_time(original, request, *args, **kwargs):
        request.received_at = time.monotonic()  # in the server's process
        original(request, *args, **kwargs)

    @_around(BaseWorker, "_enqueue_request")
    def note_the_request(original, worker, request, *args, **kwargs):
        more = {name: getattr(request, name) for name in ("lora_request", "disaggregated_params", "trace_headers")}
        asked = journal.asked(request.sampling_params, request.streaming, request.cache_salt_id, **more)
        journal.begin(request.id, request.prompt_token_ids, asked | {"received_at": request.received_at})
        try:
            return original(worker, request, *args, **kwargs)
        except Exception as error:  # the worker's loop survives only a RequestError
            journal.end(request.id, "REFUSED" if isinstance(error, RequestError) else "DIED")
            raise

    @_around(PyExecutor, "_handle_errors")
    def note_the_failures(original, executor, message=None, *, requests=None):
        finish = _FINISH_AFTER_ERROR_IN.get(sys._getframe(2).f_code.co_name, "FAILED")
        for request in executor.active_requests if requests is None else requests:
            request.note_end(finish)
        original(executor, message, requests=requests)

    @_around(PyExecutor, "_handle_canceled_requests")
    def note_those_that_never_ran(original, executor):
        for item in executor.waiting_queue:
            if item.id in executor.canceled_req_ids:
                journal.end(item.request.client_id, "CANCELLED")
        original(executor)

    @_around(PyExecutor, "_handle_responses")
    def fail_as_scripted(original, executor):
        """An error in the forward pass would end the loop, so `error_at_step` is raised here."""
        for request in list(executor.active_requests):
            step = request.play and request.play.script.get("error_at_step")
            if step and request.py_decoding_iter >= step:
                executor._handle_errors("out of KV cache", requests=[request])
        return original(executor)
