"""The earlier turns of a conversation, as both of OpenAI's APIs send them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import AliasChoices, Field

from ..harmony.events import Kind
from ..harmony.history import Entry, Role
from .body import Array, BodyPart
from .content import arguments_text, reasoning_in, text_of, unknown_text, unknown_type_of
from .errors import BadRequest
from .tools import FREE_FORM_PARAMETER, flat_name

_CALL_PARTS = ("function_call", "tool_call", "tool_use")  # LangChain repeats `tool_calls` among the content
_ROLES = {
    **dict.fromkeys(["system", "developer"], Role.DEVELOPER),
    "user": Role.USER,
    "assistant": Role.ASSISTANT,
    **dict.fromkeys(["tool", "function"], Role.RESULT),
}
_ATTRIBUTION = "x-anthropic-billing-header:"
# Some routers append the next block without a line break, so the attribution ends at its last `name=value;`.
_ATTRIBUTION_LINE = re.compile(rf"^{_ATTRIBUTION}(?:(?: *\w+=[^;\s]*(?:;|\r?$))+ *|.*)[\r\n]*", re.MULTILINE)
_PHASES = {"commentary": Kind.PREAMBLE, "final_answer": Kind.ANSWER}


class PastCall(BodyPart):
    name: str
    namespace: str | None = None
    arguments: Any = None
    input: Any = None  # the text of a call to a free-form tool

    def entry(self, call_id: str) -> Entry:
        arguments = self.arguments if self.input is None else {FREE_FORM_PARAMETER: self.input}
        return Entry(Role.CALL, arguments_text(arguments), call_id, flat_name(self.name, self.namespace))


class _ListedCall(BodyPart):
    id: str | int = ""
    function: PastCall | None = None
    custom: PastCall | None = None


class OpenAIMessage(BodyPart):
    role: str
    content: Any = None
    phase: str = ""
    name: str = Field("", validation_alias=AliasChoices("name", "tool_name"))
    tool_call_id: str | int = ""
    tool_calls: Array[_ListedCall] | None = None
    function_call: PastCall | None = None
    refusal: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    reasoning_details: Array[dict[str, Any]] | None = None
    thinking: Any = None

    def entries(self, within: str) -> Iterator[Entry]:
        role = _ROLES.get(self.role.lower()) or self._role_by_fields()
        if role is None:
            yield in_unknown_role(self.role, _text_entry(Role.USER, self.content).text)
        elif role is Role.RESULT:
            yield Entry(role, text_of(self.content), str(self.tool_call_id), self.name)
        elif role is not Role.ASSISTANT:
            yield _text_entry(role, self.content)
        else:
            yield from self._reasoning_and_text()
            for index, call in enumerate(self.tool_calls or ()):
                if not (made := call.function or call.custom):
                    raise BadRequest(f"{within}.tool_calls[{index}].function.name", "is missing.")
                yield made.entry(str(call.id))
            if self.function_call and not self.tool_calls:
                yield self.function_call.entry("")

    def _role_by_fields(self) -> Role | None:
        """Infers an unknown role from the message's fields.

        Other models' templates have other names for the assistant and tool roles, such as `model` and `ipython`.
        """
        if self.tool_calls or self.function_call:
            return Role.ASSISTANT
        return Role.RESULT if self.tool_call_id else None

    def _reasoning_and_text(self) -> Iterator[Entry]:
        content, thoughts = self.content, list[Any]()
        if isinstance(content, list):
            thoughts = [text for part in content if (text := reasoning_in(part))]
            content = [part for part in content if reasoning_in(part) is None and not self._repeats_a_call(part)]
        thoughts = thoughts or [detail.get("text") or detail.get("summary") for detail in self.reasoning_details or ()]
        # Clients send the same reasoning under several names.
        reasoning = self.reasoning or self.reasoning_content or self.thinking or list(filter(None, thoughts))
        yield Entry(Role.REASONING, reasoning_in(reasoning) or text_of(reasoning))
        yield _text_entry(Role.ASSISTANT, content or self.refusal)._replace(phase=_PHASES.get(self.phase))

    def _repeats_a_call(self, part: Any) -> bool:
        return bool(self.tool_calls) and isinstance(part, dict) and part.get("type") in _CALL_PARTS


def _text_entry(role: Role, content: Any) -> Entry:
    parts = content if isinstance(content, list) else [content]
    kinds = [unknown_type_of(part) for part in parts]
    if not any(kinds):
        return Entry(role, text_of(content))
    known = [{"text": unknown_text(part, kind)} if kind else part for part, kind in zip(parts, kinds, strict=True)]
    return Entry(role, text_of(known), unknown_type=next(filter(None, kinds)))


def in_unknown_role(role: str, text: str) -> Entry:
    """A message in a role that we do not know, as a user message that is headed by the role's name.

    The user's role is used so that the text does not gain the authority of a system message.
    """
    return Entry(Role.USER, text and f"[{role}]\n{text}", unknown_type=role)


def without_attribution(entries: Sequence[Entry]) -> list[Entry]:
    """Removes Claude Code's billing header from the system prompt.

    That line is not an instruction, and it changes with each request, which would defeat the engine's KV cache.
    """
    return [
        entry._replace(text=_ATTRIBUTION_LINE.sub("", entry.text))
        if entry.role is Role.DEVELOPER and _ATTRIBUTION in entry.text
        else entry
        for entry in entries
    ]


def ends_with_assistant_text(entries: Sequence[Entry]) -> bool:
    return bool(entries) and entries[-1].role is Role.ASSISTANT


def split_prefill(entries: Sequence[Entry]) -> tuple[Sequence[Entry], str]:
    """Splits off the assistant's text at the end of the conversation, if any. The model continues from that text."""
    return (entries[:-1], entries[-1].text) if ends_with_assistant_text(entries) else (entries, "")
