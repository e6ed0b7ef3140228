"""Hook `responses`: /v1/responses goes through our turn runner."""

import functools
from collections.abc import Sequence
from typing import Any

from ...api import options
from ...api.errors import BadRequest, error_response
from ...api.reply import Reply
from ...api.responses import ECHOED, ResponsesWriter
from ...api.responses_options import responses_options
from ...turn.result import Result
from ..patcher import Patcher, find
from . import responses_store, takeover
from .on_server import SERVER_MODULE
from .request_fields import fields_of
from .routes import mark_as_hooked
from .state import STATE

_FIELDS = ("request_id", "stream", *(name for name in ECHOED if name != "parallel_tool_calls"))
_NO_STORE = (
    "cannot be used, because this server stores no responses (it has postprocess workers, or storage is disabled). "
    "Send the whole conversation in `input`."
)


def install(patcher: Patcher) -> None:
    server_class = find(SERVER_MODULE, "OpenAIServer")
    original = server_class.openai_responses
    call_class = responses_store.function_call_class()
    takeover.install(patcher)

    @functools.wraps(original)
    async def openai_responses(self: Any, request: Any, raw_request: Any = None) -> Any:
        if not getattr(self, "use_harmony", False):
            return await original(self, request, raw_request)
        fields = fields_of(request, raw_request, _FIELDS) | {"model": getattr(self, "model", request.model)}
        can_store = getattr(self, "enable_store", False)
        try:
            if request.previous_response_id and not can_store:
                raise BadRequest("previous_response_id", _NO_STORE)
            read = responses_options(fields)
            await options.check_schemas(read.rules, "text.format")
        except BadRequest as error:
            return error_response(error)
        if "input" in fields:
            request.input = [
                call_class(**item) if item["type"] == "function_call" else item for item in fields["input"]
            ]
        taken = takeover.Takeover(self, raw_request, read.rules)
        if refusal := await taken.run(lambda: original(self, request, raw_request)):
            return refusal
        writer = ResponsesWriter(fields, read, taken.call.usage)

        async def before_closing(results: Sequence[Result]) -> None:
            await taken.report_metrics()
            if can_store and request.store:
                await responses_store.store(self, writer.body(results), results[0], read.rules.offer)

        return await Reply(taken.turns, writer, STATE.record, before_closing).response(
            getattr(raw_request, "receive", None)
        )

    mark_as_hooked(openai_responses)
    patcher.replace(server_class, "openai_responses", openai_responses)
