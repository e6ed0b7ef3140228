"""The earlier turns of a conversation, as both of OpenAI's APIs send them."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from ..harmony.prompt import Entry, Role
from .body import BodyPart
from .content import arguments_text, reasoning_in, text_of
from .errors import BadRequest
from .tools import FREE_FORM_PARAMETER, flat_name

_CALL_PARTS = ("function_call", "tool_call", "tool_use")  # LangChain repeats `tool_calls` among the content


class PastCall(BodyPart):
    name: str
    namespace: str | None = None
    arguments: Any = None
    input: Any = None  # of a free-form tool

    def entry(self, call_id: str) -> Entry:
        arguments = self.arguments if self.input is None else {FREE_FORM_PARAMETER: self.input}
        return Entry(Role.CALL, arguments_text(arguments), call_id, flat_name(self.name, self.namespace))


class _ListedCall(BodyPart):
    id: str | int = ""
    function: PastCall | None = None
    custom: PastCall | None = None


class OpenAIMessage(BodyPart):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None
    name: str = ""
    tool_call_id: str | int = ""
    tool_calls: list[_ListedCall] | None = None
    function_call: PastCall | None = None
    refusal: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    reasoning_details: list[dict[str, Any]] | None = None
    thinking: Any = None

    def entries(self, within: str) -> Iterator[Entry]:
        if self.role in ("tool", "function"):
            yield Entry(Role.RESULT, text_of(self.content), str(self.tool_call_id), self.name)
        elif self.role != "assistant":
            yield Entry(Role.USER if self.role == "user" else Role.DEVELOPER, text_of(self.content))
        else:
            yield from self._reasoning_and_text()
            for index, call in enumerate(self.tool_calls or ()):
                if not (made := call.function or call.custom):
                    raise BadRequest(f"{within}.tool_calls[{index}].function.name", "is missing.")
                yield made.entry(str(call.id))
            if self.function_call and not self.tool_calls:
                yield self.function_call.entry("")

    def _reasoning_and_text(self) -> Iterator[Entry]:
        content, thoughts = self.content, list[Any]()
        if isinstance(content, list):
            thoughts = [text for part in content if (text := reasoning_in(part))]
            content = [part for part in content if reasoning_in(part) is None and not self._repeats_a_call(part)]
        thoughts = thoughts or [detail.get("text") or detail.get("summary") for detail in self.reasoning_details or ()]
        # Clients send the same reasoning under several names.
        reasoning = self.reasoning or self.reasoning_content or self.thinking or list(filter(None, thoughts))
        yield Entry(Role.REASONING, reasoning_in(reasoning) or text_of(reasoning))
        yield Entry(Role.ASSISTANT, text_of(content) or text_of(self.refusal))

    def _repeats_a_call(self, part: Any) -> bool:
        return bool(self.tool_calls) and isinstance(part, dict) and part.get("type") in _CALL_PARTS


def ends_with_assistant_text(entries: Sequence[Entry]) -> bool:
    return bool(entries) and entries[-1].role is Role.ASSISTANT


def split_prefill(entries: Sequence[Entry]) -> tuple[Sequence[Entry], str]:
    """Take off the assistant's last text, for the model to go on from."""
    return (entries[:-1], entries[-1].text) if ends_with_assistant_text(entries) else (entries, "")
