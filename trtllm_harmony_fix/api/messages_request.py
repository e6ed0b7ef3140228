"""Reads a request to /v1/messages, Anthropic's API."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool

from ..harmony.prompt import Conversation, Entry, JsonFormat, Role
from ..turn.options import TurnOptions
from .body import Model, validated
from .content import arguments_text, reasoning_in, text_of
from .errors import BadRequest
from .fields import Body, Budget, Effort, Strings, TokenLimit
from .history import split_prefill
from .messages_reply import MessagesWriter
from .request import Parsed
from .tools import Declarations, Function, tool_set

# Claude Code's first system block. It is no instruction, and it differs between conversations, which spoils the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_ROLES = {"user": Role.USER, "assistant": Role.ASSISTANT, "system": Role.DEVELOPER}


def _as_blocks(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


_Blocks = Annotated[list[dict[str, Any]], BeforeValidator(_as_blocks)]


class _Message(Model):
    role: Literal["user", "assistant", "system"]
    content: _Blocks


class _Text(Model):
    text: str


class _ToolUse(Model):
    id: str
    name: str
    input: Any = None


class _ToolResult(Model):
    tool_use_id: str
    content: Any = None
    is_error: bool = False


class _Tool(Model):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: StrictBool = False


class _ToolChoice(Model):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Model):
    type: str
    budget_tokens: Budget = None

    @property
    def budget(self) -> int | None:
        return 0 if self.type == "disabled" else self.budget_tokens


class _Format(Model):
    schema_: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Model):
    effort: Effort = None
    format: _Format | None = None


class MessagesBody(Body):
    WITHOUT_EFFECT = frozenset({"cache_control", "context_management", "metadata", "service_tier"})

    messages: Annotated[list[_Message], Field(min_length=1)]
    max_tokens: TokenLimit = None
    system: _Blocks | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    stop_sequences: Strings | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # its name in the beta


def parse_messages(given: dict[str, Any], served_model: str, *, only_counts: bool = False) -> Parsed:
    body = validated(MessagesBody, given)
    if "max_tokens" not in body.model_fields_set and not only_counts:
        raise BadRequest("max_tokens", "is missing.")
    system = [text for block in body.system or () if (text := _BILLING_LINE.sub("", text_of(block)))]
    said = [entry for i, message in enumerate(body.messages) for entry in _entries(message, f"messages[{i}].content")]
    entries, prefill = split_prefill([Entry(Role.DEVELOPER, "\n".join(system)), *said])
    declared, choice = _declarations(body.tools or []), body.tool_choice
    as_openai = {"tool": {"name": choice.name}, "any": "required"}.get(choice.type, choice.type)
    tools = tool_set(declared.tools, as_openai, parallel=not choice.disable_parallel_tool_use)
    given_format = body.output_config.format or body.output_format
    wanted = JsonFormat(given_format.schema_, strict=True) if given_format else None
    options = TurnOptions(
        tools=tools,
        answer_format=wanted,
        stop=tuple(filter(None, body.stop_sequences or ())),
        max_tokens=body.max_tokens,
        reasoning_budget=body.thinking.budget if body.thinking else None,
        streamed=body.stream,
        prefill=prefill,
        passes_on_bad_json=False,
    )
    # Without `thinking`, Anthropic's effort buys no reasoning. Claude Code asks for mere titles so, at high effort.
    is_quick = not (body.thinking or declared.functions)
    effort = "low" if is_quick and body.output_config.effort else body.output_config.effort
    request = body.request(
        Conversation(entries, declared.tools if tools else (), wanted, effort),
        options,
        default_effort="low" if is_quick else "medium",
        format_field="output_config.format",
        hosted_tools=declared.hosted,
        mentions_tools=body.tools is not None or choice.type != "auto",
    )
    return Parsed(request, functools.partial(MessagesWriter, body.model or served_model))


def _declarations(tools: list[_Tool]) -> Declarations:
    declared = Declarations()
    for index, tool in enumerate(tools):
        if tool.type != "custom" and tool.input_schema is None:
            declared.hosted.add(tool.type)
        elif not tool.name:
            raise BadRequest(f"tools[{index}].name", "is missing.")
        else:
            schema = tool.input_schema or {}
            declared.add(Function(name=tool.name, description=tool.description, parameters=schema, strict=tool.strict))
    return declared


def _entries(message: _Message, within: str) -> Iterator[Entry]:
    """Text blocks that follow each other are one message."""
    role = _ROLES[message.role]
    blocks = (_entry(block, role, f"{within}[{index}]") for index, block in enumerate(message.content))
    for is_text, run in itertools.groupby(blocks, lambda entry: entry.role is role):
        entries = list(run)
        yield from [Entry(role, "\n".join(entry.text for entry in entries))] if is_text else entries


def _entry(block: dict[str, Any], role: Role, within: str) -> Entry:
    kind = block.get("type")
    if kind == "text":
        return Entry(role, validated(_Text, block, within).text)
    if kind == "tool_use":
        use = validated(_ToolUse, block, within)
        return Entry(Role.CALL, arguments_text(use.input), use.id, use.name)
    if kind == "tool_result":
        result = validated(_ToolResult, block, within)
        return Entry(Role.RESULT, "Error: " * result.is_error + text_of(result.content), result.tool_use_id)
    if (reasoning := reasoning_in(block)) is not None:
        return Entry(Role.REASONING, reasoning)
    if not isinstance(kind, str):
        raise BadRequest(f"{within}.type", "is missing.")
    # The rest of what an assistant can hold is the work of Anthropic's own tools, much of it encrypted.
    return Entry(Role.REASONING, f"[{kind} omitted]") if role is Role.ASSISTANT else Entry(role, text_of(block))
