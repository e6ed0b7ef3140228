"""A conversation, and the prompt that shows it to gpt-oss. docs/how-it-works.md states the rules."""

import datetime
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .events import Kind
from .history import Entry, Role, call_of_each_result, end_of_old_reasoning, final_answers
from .render import ASSISTANT, HEADERS, Parts, call_header
from .schema_refs import Work
from .tokens import CALL, CHANNEL, END, MESSAGE, START
from .tool_text import function_text
from .tools import MAX_NAME, Tool

_EFFORT_LINE = re.compile(r"^[ \t]*reasoning(?:[_ ]effort)?[ \t]*:[ \t]*(low|medium|high)\.?[ \t\r]*$", re.I | re.M)
_IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
_SHOWN_WITHOUT_TEXT = (Role.CALL, Role.RESULT, Role.NEW_TOOL)
_LEADING = (Role.DEVELOPER, Role.NEW_TOOL)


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
    effort: str | None = None  # the reasoning effort, if the request names one
    identity: str = ""  # replaces the first line of the system message


def prompt_parts(conversation: Conversation, default_effort: str, today: datetime.date) -> Parts:
    entries = [entry for entry in conversation.entries if entry.text or entry.role in _SHOWN_WITHOUT_TEXT]
    leading = next((i for i, entry in enumerate(entries) if entry.role not in _LEADING), len(entries))
    instructions = "\n\n".join(entry.text for entry in entries[:leading] if entry.text)
    # A tool that the client added later is shown at that point, so that the cached prefix before it stays valid.
    later_names = {entry.tool for entry in entries[leading:] if entry.role is Role.NEW_TOOL}
    first_tools = [tool for tool in conversation.functions if tool.name not in later_names]
    later_tools = {tool.name: tool for tool in conversation.functions if tool.name in later_names}
    effort = conversation.effort or (line[1].lower() if (line := _EFFORT_LINE.search(instructions)) else default_effort)
    work = Work()
    parts = [START, "system", MESSAGE, _system_text(conversation, effort, today), END]
    if developer := "\n\n".join(_developer_sections(instructions, first_tools, conversation.answer_format, work)):
        parts += [START, "developer", MESSAGE, developer, END]
    for message in _history(entries[leading:], later_tools, work):
        parts += message
    return [*parts, *ASSISTANT]  # type: ignore[list-item]


def _system_text(conversation: Conversation, effort: str, today: datetime.date) -> str:
    """The system message. Its wording must stay as it is, because the model was trained on it."""
    text = (
        f"{conversation.identity or _IDENTITY}\n"
        f"Knowledge cutoff: 2024-06\nCurrent date: {today}\n\nReasoning: {effort}\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message."
    )
    if conversation.functions:
        text += "\nCalls to these tools must go to the commentary channel: 'functions'."
    return text


def _developer_sections(
    instructions: str, tools: Sequence[Tool], answer: JsonFormat | None, work: Work
) -> Iterator[str]:
    if instructions:
        yield f"# Instructions\n\n{instructions}"
    if tools:
        yield _tools_text(tools, work)
    if answer:
        description = "".join(f"// {line}\n" for line in answer.description.splitlines())
        schema = json.dumps(answer.schema, ensure_ascii=False, separators=(",", ":"))
        yield f"# Response Formats\n\n## {answer.name or 'response'}\n\n{description}{schema}"


def _tools_text(tools: Sequence[Tool], work: Work) -> str:
    functions = (function_text(tool.name, tool.description, tool.parameters or None, work) for tool in tools)
    return "\n\n".join(["# Tools", "## functions", "namespace functions {", *functions, "} // namespace functions"])


def _history(entries: Sequence[Entry], tools_to_show: dict[str, Tool], work: Work) -> Iterator[Parts]:
    answers, old_reasoning_ends = final_answers(entries), end_of_old_reasoning(entries)
    call_of = call_of_each_result(entries)
    results_of: dict[int, list[Entry]] = {}
    for result, call in call_of.items():
        results_of.setdefault(call, []).append(entries[result])
    for role, run in itertools.groupby(enumerate(entries), lambda numbered: numbered[1].role):
        if role is Role.NEW_TOOL:
            if tools := [tool for _, entry in run if (tool := tools_to_show.pop(entry.tool, None))]:
                yield (START, "developer", MESSAGE, _tools_text(tools, work), END)
            continue
        for index, entry in run:
            if role is Role.CALL:
                yield (*ASSISTANT, *call_header(Tool(_as_name(entry.tool))), entry.text, CALL)
                # The model sees no call ids, so each result must directly follow its call.
                yield from (_result(entry.tool, result.text) for result in results_of.get(index, ()))
            elif role is Role.RESULT:
                if index not in call_of:
                    yield _result(entry.tool or "unknown", entry.text)
            elif role is Role.ASSISTANT:
                yield (*ASSISTANT, *HEADERS[Kind.ANSWER if index in answers else Kind.PREAMBLE], entry.text, END)
            elif role is not Role.REASONING:
                yield (START, role.value, MESSAGE, entry.text, END)
            elif index > old_reasoning_ends:
                yield (*ASSISTANT, *HEADERS[Kind.REASONING], entry.text, END)


def _as_name(tool: str) -> str:
    """Shorten a tool name from the history to one line, so that an invalid name does not fail the request."""
    return " ".join(tool[:MAX_NAME].splitlines())


def _result(tool: str, text: str) -> Parts:
    return (START, f"functions.{_as_name(tool)} to=assistant", CHANNEL, "commentary", MESSAGE, text, END)
