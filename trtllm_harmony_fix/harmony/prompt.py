"""A conversation, and the prompt that shows it to gpt-oss. docs/prompt.md states the rules."""

import datetime
import enum
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .events import Kind
from .render import ASSISTANT, HEADERS, Parts, call_header
from .tokens import CALL, CHANNEL, END, MESSAGE, START
from .tool_text import function_text
from .tools import Tool

_EFFORT_LINE = re.compile(r"^[ \t]*reasoning(?:[_ ]effort)?[ \t]*:[ \t]*(low|medium|high)\.?[ \t\r]*$", re.I | re.M)


class Role(enum.Enum):
    DEVELOPER = "developer"
    USER = "user"
    REASONING = "reasoning"
    ASSISTANT = "assistant"
    CALL = "call"
    RESULT = "result"


class Entry(NamedTuple):
    """One message of a conversation, whichever API it came through."""

    role: Role
    text: str
    call_id: str = ""
    tool: str = ""


@dataclass(frozen=True)
class JsonFormat:
    schema: Mapping[str, Any]
    strict: bool = False  # the answer must fit the schema, and not only be JSON of the right type
    name: str = ""
    description: str = ""


@dataclass(frozen=True)
class Conversation:
    entries: Sequence[Entry]
    functions: Sequence[Tool] = ()
    answer_format: JsonFormat | None = None
    effort: str | None = None  # if the request names one


def prompt_parts(conversation: Conversation, default_effort: str, today: datetime.date) -> Parts:
    entries = [entry for entry in conversation.entries if entry.text or entry.role in (Role.CALL, Role.RESULT)]
    leading = next((i for i, entry in enumerate(entries) if entry.role is not Role.DEVELOPER), len(entries))
    instructions = "\n\n".join(entry.text for entry in entries[:leading])
    effort = conversation.effort or (line[1].lower() if (line := _EFFORT_LINE.search(instructions)) else default_effort)
    parts = [START, "system", MESSAGE, _system_text(effort, today, bool(conversation.functions)), END]
    if developer := "\n\n".join(_developer_sections(instructions, conversation)):
        parts += [START, "developer", MESSAGE, developer, END]
    for message in _history(entries[leading:]):
        parts += message
    return [*parts, *ASSISTANT]  # type: ignore[list-item]


def _system_text(effort: str, today: datetime.date, has_functions: bool) -> str:
    """The model was trained on these very words."""
    text = (
        "You are ChatGPT, a large language model trained by OpenAI.\n"
        f"Knowledge cutoff: 2024-06\nCurrent date: {today}\n\nReasoning: {effort}\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message."
    )
    if has_functions:
        text += "\nCalls to these tools must go to the commentary channel: 'functions'."
    return text


def _developer_sections(instructions: str, conversation: Conversation) -> Iterator[str]:
    if instructions:
        yield f"# Instructions\n\n{instructions}"
    if conversation.functions:
        yield "# Tools\n\n## functions\n\nnamespace functions {"
        for tool in conversation.functions:
            yield function_text(tool.name, tool.description, tool.parameters or None)
        yield "} // namespace functions"
    if answer := conversation.answer_format:
        description = "".join(f"// {line}\n" for line in answer.description.splitlines())
        schema = json.dumps(answer.schema, ensure_ascii=False, separators=(",", ":"))
        yield f"# Response Formats\n\n## {answer.name or 'response'}\n\n{description}{schema}"


def _history(entries: Sequence[Entry]) -> Iterator[Parts]:
    answers = _final_answers(entries)
    last_answer, tool_of_call = max(answers, default=-1), {}
    for index, (role, text, call_id, tool) in enumerate(entries):
        if role is Role.CALL:
            tool_of_call[call_id] = tool
            yield (*ASSISTANT, *call_header(Tool(tool)), text, CALL)
        elif role is Role.RESULT:
            called = tool_of_call.get(call_id)
            name = (called or tool) if call_id else (tool or called)  # without an id, `called` is only the last call
            yield (START, f"functions.{name or 'unknown'} to=assistant", CHANNEL, "commentary", MESSAGE, text, END)
        elif role is Role.ASSISTANT:
            yield (*ASSISTANT, *HEADERS[Kind.ANSWER if index in answers else Kind.PREAMBLE], text, END)
        elif role is not Role.REASONING:
            yield (START, role.value, MESSAGE, text, END)
        elif index > last_answer:
            yield (*ASSISTANT, *HEADERS[Kind.REASONING], text, END)


def _final_answers(entries: Sequence[Entry]) -> set[int]:
    """The indexes of the answers. The assistant's text is only a preamble if more text, a call or a result follows."""
    roles = [(index, entry.role) for index, entry in enumerate(entries) if entry.role is not Role.REASONING]
    return {
        index
        for (index, role), (_, next_role) in itertools.pairwise([*roles, (len(entries), Role.USER)])
        if role is Role.ASSISTANT and next_role in (Role.USER, Role.DEVELOPER)
    }
