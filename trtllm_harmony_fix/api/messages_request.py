"""Reads a request to /v1/messages, Anthropic's API."""

import functools
import itertools
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..harmony.history import Entry, Role
from ..harmony.prompt import Conversation, JsonFormat
from ..turn.options import TurnOptions
from .body import Array, BodyPart, validated
from .content import arguments_text, reasoning_in, text_of, unknown_text, unknown_type_of
from .errors import BadRequest
from .fields import Body, Budget, Effort, StopStrings
from .history import in_unknown_role, split_prefill
from .limits import MAX_MESSAGES, MAX_TOOLS
from .messages_reply import MessagesWriter
from .messages_tools import CHANGE_TYPES, AnthropicTool, MessagesTools
from .reasoning import ReasoningDisplay, hides_reasoning, unpacked
from .request import Parsed
from .tools import tool_set

_ROLES = {"user": Role.USER, "assistant": Role.ASSISTANT, "system": Role.DEVELOPER, "developer": Role.DEVELOPER}


def _as_blocks(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


_Blocks = Annotated[Array[dict[str, Any]], BeforeValidator(_as_blocks)]


class _TextBlock(BodyPart):
    text: str


class _ToolUseBlock(BodyPart):
    id: str
    name: str
    input: Any = None


class _ToolResultBlock(BodyPart):
    tool_use_id: str
    content: Any = None
    is_error: bool = False
    status: str = ""


class _AnthropicToolChoice(BodyPart):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(BodyPart):
    type: str
    budget_tokens: Budget = None

    @property
    def budget(self) -> int | None:
        return 0 if self.type == "disabled" else self.budget_tokens


class _OutputFormat(BodyPart):
    schema_: dict[str, Any] = Field(alias="schema")


class _OutputConfig(BodyPart):
    effort: Effort = None
    format: _OutputFormat | None = None


class _AnthropicMessage(BodyPart):
    role: str
    content: _Blocks | None = None  # a system message may do no more than change the effort
    output_config: _OutputConfig = _OutputConfig()
    clear_at: str = "never"


class _Thread(BodyPart):
    previous_message_id: str = ""


class MessagesBody(Body):
    WITHOUT_EFFECT = frozenset(
        {"cache_control", "context_management", "diagnostics", "inference_geo", "metadata", "service_tier", "speed"}
    )

    messages: Annotated[Array[_AnthropicMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Budget = None
    system: _Blocks | None = None
    tools: Annotated[Array[AnthropicTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: _AnthropicToolChoice = _AnthropicToolChoice()
    thinking: _ThinkingConfig | None = None
    stop_sequences: StopStrings | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OutputFormat | None = None  # the name of `output_config.format` in Anthropic's beta
    thread: _Thread = _Thread()
    mcp_servers: list[Any] | None = None


def parse_messages(given: dict[str, Any], served_model: str, *, only_counts: bool = False) -> Parsed:
    body = validated(MessagesBody, given)
    if "max_tokens" not in body.model_fields_set and not only_counts:
        raise BadRequest("max_tokens", "is missing.")
    if body.thread.previous_message_id:
        raise BadRequest("thread", "is kept on Anthropic's servers. Send the whole conversation in `messages`.")
    # A `max_tokens` of 0 asks only to fill the prompt cache, but the engine must generate at least one token.
    max_tokens = 1 if body.max_tokens == 0 else body.max_tokens
    system = [text for block in body.system or () if (text := text_of(block))]
    offered = MessagesTools(body.tools or ())
    entries, prefill = split_prefill([Entry(Role.DEVELOPER, "\n".join(system)), *_history(body.messages, offered)])
    declared, choice = offered.declared, body.tool_choice
    if body.mcp_servers:
        declared.hosted.add("mcp_servers")
    as_openai = {"tool": {"name": choice.name}, "any": "required"}.get(choice.type, choice.type)
    tools = tool_set(declared, as_openai, parallel=not choice.disable_parallel_tool_use)
    given_format = body.output_config.format or body.output_format
    wanted = JsonFormat(given_format.schema_, strict=True) if given_format else None
    options = TurnOptions(
        tools=tools,
        answer_format=wanted,
        stop=tuple(filter(None, body.stop_sequences or ())),
        max_tokens=max_tokens,
        reasoning_budget=body.thinking.budget if body.thinking else None,
        streamed=body.stream,
        prefill=prefill,
        passes_on_bad_json=False,
    )
    # On Anthropic's API, a request without `thinking` gets no reasoning at any effort. Claude Code relies on that:
    # it asks for a conversation's title at high effort. So without `thinking` or tools, the effort is low.
    is_quick = not (body.thinking or declared.functions)
    configs = [body.output_config, *(message.output_config for message in body.messages)]
    effort = next((config.effort for config in reversed(configs) if config.effort), None)
    request = body.to_request(
        Conversation(entries, declared.tools if tools else (), wanted, "low" if is_quick and effort else effort),
        options,
        default_effort="low" if is_quick else "medium",
        format_field="output_config.format",
        hosted_tools=declared.hosted,
        mentions_tools=body.tools is not None or choice.type != "auto",
    )
    display = ReasoningDisplay.PACKED if hides_reasoning(given) else ReasoningDisplay.SHOWN
    # A client that did not ask for thinking may take the first block for the answer.
    if not body.thinking or body.thinking.type == "disabled":
        display = ReasoningDisplay.LEFT_OUT
    return Parsed(request, functools.partial(MessagesWriter, body.model or served_model, max_tokens, display))


def _history(messages: list[_AnthropicMessage], offered: MessagesTools) -> Iterator[Entry]:
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    for index, message in enumerate(messages):
        if message.content is None and message.role != "system":
            raise BadRequest(f"messages[{index}].content", "is missing.")
        if message.clear_at != "next_user_message" or index >= last_user:
            yield from _entries(message, f"messages[{index}].content")
        for number, block in enumerate(message.content or ()):
            yield from offered.apply(block, f"messages[{index}].content[{number}]")


def _entries(message: _AnthropicMessage, within: str) -> Iterator[Entry]:
    """The entries of one message. Consecutive text blocks are joined into one entry."""
    known_role = _ROLES.get(message.role.lower())
    role = known_role or Role.USER
    shown = (numbered for numbered in enumerate(message.content or ()) if numbered[1].get("type") not in CHANGE_TYPES)
    blocks = (_entry(block, role, f"{within}[{index}]") for index, block in shown)
    for is_text, run in itertools.groupby(blocks, lambda entry: entry.role is role):
        entries = list(run)
        if not is_text:
            yield from entries
            continue
        text, unknown = "\n".join(entry.text for entry in entries), max(entry.unknown_type for entry in entries)
        yield Entry(role, text, unknown_type=unknown) if known_role else in_unknown_role(message.role, text)


def _entry(block: dict[str, Any], role: Role, within: str) -> Entry:
    kind = block.get("type")
    if kind == "text":
        return Entry(role, validated(_TextBlock, block, within).text)
    if kind == "tool_use":
        use = validated(_ToolUseBlock, block, within)
        return Entry(Role.CALL, arguments_text(use.input), use.id, use.name)
    if kind == "tool_result":
        result = validated(_ToolResultBlock, block, within)
        prefix = "Error: " if result.is_error or result.status == "failed" else ""
        return Entry(Role.RESULT, prefix + _blocks_text(result.content), result.tool_use_id)
    if (reasoning := reasoning_in(block)) is not None:
        return Entry(Role.REASONING, reasoning or unpacked(block.get("signature"), f"{within}.signature"))
    if not isinstance(kind, str):
        raise BadRequest(f"{within}.type", "is missing.")
    if kind == "compaction":  # a summary, in place of the messages before it
        return Entry(role, text_of(block.get("content")))
    if role is Role.ASSISTANT and kind.endswith(("_tool_use", "_tool_result")):
        # These blocks come from tools that Anthropic's servers run, and much of their content is encrypted.
        return Entry(Role.REASONING, f"[{kind} omitted]")
    if unknown_type_of(block):
        return Entry(role, unknown_text(block, kind), unknown_type=kind)
    return Entry(role, _blocks_text(block))


def _blocks_text(content: Any) -> str:
    return text_of([_simplified(block) for block in content] if isinstance(content, list) else _simplified(content))


def _simplified(block: Any) -> Any:
    """Prepares a block for the prompt.

    A document of plain text becomes that text. `cache_control` is dropped, because clients move it with every request,
    which would change the prompt.
    """
    if not isinstance(block, dict):
        return block
    source = block.get("source")
    if block.get("type") == "document" and isinstance(source, dict) and source.get("type") in ("text", "content"):
        lines = [block.get("title"), block.get("context"), source.get("data") or source.get("content")]
        return {"text": "\n".join(["[document]", *map(text_of, filter(None, lines))])}
    return {key: value for key, value in block.items() if key != "cache_control"}
