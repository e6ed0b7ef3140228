"""Reads a request to /v1/chat/completions."""

import functools
from typing import Annotated, Any

from pydantic import Field

from .body import Array, BodyPart, validated
from .chat_reply import ChatStyle, ChatWriter
from .fields import OpenAIBody
from .history import OpenAIMessage
from .limits import MAX_MESSAGES
from .reasoning import hides_reasoning
from .request import Parsed
from .tools import Declarations

MAX_CHOICES = 128


class _StreamOptions(BodyPart):
    include_usage: bool = True
    continuous_usage_stats: bool = False


class ChatBody(OpenAIBody):
    messages: Annotated[Array[OpenAIMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    response_format: dict[str, Any] | None = None
    stream_options: _StreamOptions | None = None
    functions: Array[dict[str, Any]] | None = None
    function_call: Any = None
    web_search_options: dict[str, Any] | None = None  # even `{}` asks for a search


def parse_chat(given: dict[str, Any], served_model: str) -> Parsed:
    body = validated(ChatBody, given)
    is_legacy = bool(body.functions) and not body.tools  # OpenAI's form from before `tools`
    if is_legacy:
        tools = [{"function": function} for function in body.functions or ()]
        body = body.model_copy(update={"tools": tools, "tool_choice": body.function_call, "parallel_tool_calls": False})
    declared = Declarations(is_chat=True)
    declared.read(body.tools or ())
    if body.web_search_options is not None:
        declared.hosted.add("web_search_options")
    entries = [entry for i, message in enumerate(body.messages) for entry in message.entries(f"messages[{i}]")]
    request = body.to_openai_request(
        entries, declared, body.response_format, format_field="response_format", default_effort="low", choices=body.n
    )
    usage = body.stream_options
    style = ChatStyle(
        model=body.model or served_model,
        usage="unasked" if usage is None else "last" if usage.include_usage else "never",
        has_running_usage=bool(usage and usage.continuous_usage_stats),
        has_token_details="disaggregated_params" not in request.other_fields,
        free_form=frozenset(tool.name for tool in declared.tools if tool.takes_text),
        is_legacy=is_legacy,
        shows_reasoning=not hides_reasoning(given),
    )
    return Parsed(request, functools.partial(ChatWriter, style))
