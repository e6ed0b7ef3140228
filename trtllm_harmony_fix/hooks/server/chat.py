"""Hook `chat`: /v1/chat/completions goes through our turn runner."""

import functools
from typing import Any

from ...api import options
from ...api.chat import ChatWriter
from ...api.errors import BadRequest, error_response
from ...api.reply import Reply
from ..patcher import Patcher, find
from . import takeover
from .on_server import SERVER_MODULE
from .request_fields import fields_of
from .routes import mark_as_hooked
from .state import STATE

_FIELDS = (
    *("model", "stream", "stream_options", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("stop", "include_stop_str_in_output"),
)


def install(patcher: Patcher) -> None:
    server_class = find(SERVER_MODULE, "OpenAIServer")
    original = server_class.chat_harmony
    takeover.install(patcher)

    @functools.wraps(original)
    async def chat_harmony(self: Any, request: Any, raw_request: Any = None) -> Any:
        disaggregated = getattr(request, "disaggregated_params", None)
        fields = fields_of(request, raw_request, _FIELDS)
        if "messages" in fields:
            request.messages = fields["messages"]
        if getattr(disaggregated, "request_type", None) == "context_only":
            return await original(self, request, raw_request)  # one token, for a generation server to go on from
        try:
            rules = options.chat_rules(fields)
            await options.check_schemas(rules, "response_format")
        except BadRequest as error:
            return error_response(error)
        taken = takeover.Takeover(self, raw_request, rules)
        if refusal := await taken.run(lambda: original(self, request, raw_request)):
            return refusal
        writer = ChatWriter(fields, taken.turns, taken.call.usage)
        reply = Reply(taken.turns, writer, STATE.record, taken.report_metrics)
        return await reply.response(getattr(raw_request, "receive", None))

    mark_as_hooked(chat_harmony)
    patcher.replace(server_class, "chat_harmony", chat_harmony)
