"""Reads a request to /v1/responses."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ..harmony.history import Entry, Role
from ..harmony.prompt import JsonFormat
from .body import Array, BodyPart, compact, validated
from .content import text_of
from .errors import BadRequest, id_in_use
from .fields import Name, OpenAIBody
from .limits import MAX_ECHO, MAX_ECHOED_FIELD, MAX_MESSAGES, MAX_TOOLS, too_large
from .reasoning import ReasoningDisplay, hides_reasoning
from .request import Parsed, new_id
from .responses_items import entries_of
from .responses_reply import ResponsesStyle, ResponsesWriter
from .responses_updates import UPDATE_TYPES, Updates
from .store import Link, Store
from .tools import Declarations

# The request's fields that a response repeats as they came, each with its default.
_ECHOED: dict[str, Any] = {
    **dict.fromkeys(["instructions", "max_tool_calls", "previous_response_id", "prompt", "user"]),
    **dict.fromkeys(["prompt_cache_key", "safety_identifier"]),
    "background": False,
    "metadata": {},
    "service_tier": "auto",
    "tool_choice": "auto",
    "truncation": "disabled",
}
_NO_STORE = "cannot be used, because this server stores no responses. Send the whole conversation in `input`."


class _TextConfig(BodyPart):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesBody(OpenAIBody):
    WITHOUT_EFFECT = OpenAIBody.WITHOUT_EFFECT | {*_ECHOED, "client_metadata", "stream_options"}
    # These two are not ignored: `background` is refused, and `truncation` adds advice when a prompt is too long.
    WITHOUT_EFFECT -= {"background", "truncation"}

    input: Annotated[Array[dict[str, Any]], Field(max_length=MAX_MESSAGES), BeforeValidator(_as_items)] | None = None
    instructions: Any = None
    previous_response_id: str | None = None
    request_id: Name | None = None
    store: bool = True
    include: Array[str] | None = None
    text: _TextConfig = _TextConfig()


def parse_responses(given: dict[str, Any], served_model: str, store: Store | None) -> Parsed:
    body = validated(ResponsesBody, given)
    for name in ("prompt", "conversation"):
        if given.get(name):
            raise BadRequest(name, "is kept on OpenAI's servers, so it cannot be used here. Send its text in `input`.")
    if body.input is None and not body.previous_response_id:
        raise BadRequest("input", "is missing.")
    if body.previous_response_id and not store:
        raise BadRequest("previous_response_id", _NO_STORE)
    if store and body.store and body.request_id and body.request_id in store:
        raise id_in_use()
    earlier = store.link(body.previous_response_id) if store and body.previous_response_id else None
    declared = Declarations()
    updates = Updates(declared)
    for update in _earlier_updates(earlier) if earlier else ():
        updates.apply(json.loads(update), "previous_response_id")
    declared.read(body.tools or ())
    added = _read_input(body.input or (), earlier, updates, store)
    body = body.model_copy(update={"reasoning_effort": updates.effort or body.reasoning_effort})
    body = body.model_copy(update={"text": body.text.model_copy(update={"format": updates.format or body.text.format})})
    entries = [Entry(Role.DEVELOPER, text_of(body.instructions)), *added.conversation()]
    request = body.to_openai_request(
        entries, declared, body.text.format, format_field="text.format", default_effort="medium"
    )
    if "message.output_text.logprobs" in (body.include or ()):
        request = dataclasses.replace(request, logprobs_field="include")
    packs_reasoning = "reasoning.encrypted_content" in (body.include or ())
    when_hidden = ReasoningDisplay.PACKED if packs_reasoning else ReasoningDisplay.LEFT_OUT
    style = ResponsesStyle(
        id=body.request_id or new_id("resp_"),
        echo=_echo(given, body, request.options.answer_format)
        | {"model": served_model or body.model, "store": bool(store and body.store)},
        declared=declared.functions,
        has_summary=body.reasoning.summary not in (None, "none"),
        packs_reasoning=packs_reasoning,
        reasoning=when_hidden if hides_reasoning(given) else ReasoningDisplay.SHOWN,
        store=store if body.store else None,
        input=added,
    )
    return Parsed(request, functools.partial(ResponsesWriter, style))


def _earlier_updates(earlier: Link) -> list[str]:
    updates = earlier.all_updates()
    if len(updates) > MAX_TOOLS or sum(map(len, updates)) > MAX_ECHO:
        problem = "leads to too many changes of tools or settings. Send the whole conversation in `input`."
        raise too_large("previous_response_id", problem)
    return updates


def _read_input(items: Sequence[dict[str, Any]], earlier: Link | None, updates: Updates, store: Store | None) -> Link:
    entries: list[Entry] = []
    applied = []
    for index, item in enumerate(items):
        new_tools = []
        if item.get("type") in UPDATE_TYPES:
            new_tools = updates.apply(item, f"input[{index}]")
            applied.append(compact(item))
        entries += [*entries_of(item, f"input[{index}]", store), *new_tools]
    return Link(earlier, entries, applied)


def _echo(given: dict[str, Any], body: ResponsesBody, wanted: JsonFormat | None) -> dict[str, Any]:
    """The request's settings as the response repeats them.

    They include every field that OpenAI's schema and the Open Responses schema require.
    """
    echo = {name: default if given.get(name) is None else given[name] for name, default in _ECHOED.items()}
    summary = body.reasoning.summary
    echo |= {
        "tools": [_echoed_tool(tool) for tool in body.tools or ()],
        "tool_choice": _echoed_choice(echo["tool_choice"]),
        "text": body.text.model_dump(exclude_none=True) | {"format": _echoed_format(body.text.format or {}, wanted)},
        "reasoning": {"effort": body.effort(), "summary": None if summary == "none" else summary},
        "parallel_tool_calls": body.parallel_tool_calls,
        "max_output_tokens": body.max_output_tokens,
        "top_logprobs": body.top_logprobs,
        "temperature": 1.0 if body.temperature is None else body.temperature,
        "top_p": 1.0 if body.top_p is None else body.top_p,
        "presence_penalty": body.presence_penalty or 0.0,
        "frequency_penalty": body.frequency_penalty or 0.0,
    }
    return {name: _within_its_limit(name, value) for name, value in echo.items()}


def _within_its_limit(name: str, value: Any) -> Any:
    if not isinstance(value, str | list | dict | float) or (name == "instructions" and isinstance(value, str)):
        return value  # instructions as a string are already limited by the context length
    most = MAX_ECHO if name in ("instructions", "tools", "tool_choice", "text") else MAX_ECHOED_FIELD
    if len(text := json.dumps(value, ensure_ascii=False)) > most:
        raise too_large(name, f"is longer than {most} characters of JSON.")
    is_json = "NaN" not in text and "Infinity" not in text  # Python's clients can send these non-JSON values
    return value if is_json else json.loads(text, parse_constant=lambda _: None)


def _echoed_choice(choice: Any) -> Any:
    """`tool_choice` in the form of the Responses API, even if the request gave it in chat's form."""
    if not isinstance(choice, dict):
        return choice
    kind = choice.get("type") or "function"
    if kind in ("none", "auto", "required"):
        return kind
    fields = nested if isinstance(nested := choice.get(kind), dict) else choice
    if kind == "allowed_tools":
        tools = [_echoed_choice(tool) for tool in fields.get("tools") or ()]
        return {"type": kind, "mode": fields.get("mode") or "auto", "tools": tools}
    return {"type": kind} | {key: fields[key] for key in ("name", "namespace") if fields.get(key)}


def _echoed_format(given: dict[str, Any], wanted: JsonFormat | None) -> dict[str, Any]:
    if not wanted or (given.get("type") == "json_object" and not given.get("schema")):
        return given | {"type": given.get("type") or "text"}
    named = {"type": "json_schema", "name": wanted.name or "response", "description": wanted.description or None}
    return named | {"schema": wanted.schema, "strict": wanted.strict}


def _echoed_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if (tool.get("type") or "function") != "function":
        return tool
    return {
        "description": None,
        "parameters": None,
        "strict": False,
        **(tool.get("function") or tool),
        "type": "function",
    }
