"""Writes a reply of /v1/chat/completions."""

import time
from collections.abc import Collection, Sequence
from json.encoder import encode_basestring_ascii as quote
from typing import Any, Literal, NamedTuple

from ..harmony.events import CallStart, Kind, Text
from ..harmony.tools import Call
from ..turn.result import Event, TurnResult, joined
from .body import compact
from .call_ids import CallIds
from .errors import Failure, openai_error
from .request import Usage, new_id
from .tools import free_form_arguments, free_form_input

_DONE = "data: [DONE]\n\n"
_REASONING, _CALL = Kind.REASONING, Kind.CALL  # looking a member up on its enum is slow


class ChatStyle(NamedTuple):
    model: str
    # TensorRT-LLM sends usage unasked, and a chunk with no choices would break a client that does not expect one.
    usage: Literal["unasked", "last", "never"] = "unasked"
    has_running_usage: bool = False
    has_token_details: bool = True  # a disaggregated front end refuses fields that it does not know
    free_form: Collection[str] = ()
    is_legacy: bool = False  # the request had `functions`, so its client reads `function_call`
    shows_reasoning: bool = True


class _CallsSent:
    def __init__(self) -> None:
        self.count = 0
        self.characters: int | None = None  # argument characters sent for the open call; None if no call is open


class ChatWriter:
    def __init__(self, style: ChatStyle, usage: Usage) -> None:
        self.id, self.call_ids = new_id("chatcmpl-"), CallIds()
        self._style, self._usage = style, usage
        self._identity = {"id": self.id, "created": int(time.time()), "model": style.model}
        self._head = f'data: {compact(self._identity)[:-1]},"object":"chat.completion.chunk","choices":['
        self._sent: list[_CallsSent] = []

    def opening(self) -> str:
        # The chunk with the role is sent with the first token, because load generators time the first chunk.
        return ""

    def write(self, choice: int, events: Sequence[Event]) -> str:
        frames = ""
        while len(self._sent) <= choice:  # OpenAI's stream helper fails unless the choices begin in order
            frames += self._frame(len(self._sent), '{"role":"assistant"}')
            self._sent.append(_CallsSent())
        sent = self._sent[choice]
        for event in events if len(events) == 1 else joined(events):
            if not isinstance(event, Text):
                delta = self._call_delta(choice, sent, event)
            elif event.kind is _CALL:
                delta = self._arguments_delta(sent, event.text)
            elif event.kind is _REASONING:
                if not self._style.shows_reasoning:
                    continue
                text = quote(event.text)
                delta = f'{{"reasoning":{text},"reasoning_content":{text}}}'
            else:
                delta = f'{{"content":{quote(event.text)}}}'
            frames += self._frame(choice, delta)
        return frames

    def keep_alive(self) -> str:
        """Sends empty lines. Benchmark clients count any chunk as a token, and NVIDIA's cannot read an SSE comment."""
        return "\n\n"

    def closing(self, results: Sequence[TurnResult]) -> str:
        frames, usage_fields = [], self._usage_fields(results)
        if self._style.usage == "never":
            del usage_fields["usage"]
        for choice, result in enumerate(results):
            ending = f'"{self._finish_reason(result)}"'
            if result.stop_string is not None:
                ending += f',"stop_reason":{quote(result.stop_string)}'
            is_last = result is results[-1] and self._style.usage != "last"
            frames += [self.write(choice, result.last_events)]
            frames += [self._frame(choice, "{}", ending, usage_fields if is_last else None)]
        if self._style.usage == "last":
            frames.append(f"{self._head}],{compact(usage_fields)[1:]}\n\n")
        return "".join(frames) + _DONE

    def failure(self, error: Failure) -> str:
        return f"data: {compact(openai_error(error))}\n\n{_DONE}"

    def body(self, results: Sequence[TurnResult]) -> str:
        choices = [
            {
                "index": index,
                "message": self._message(index, result),
                "logprobs": None,
                "finish_reason": self._finish_reason(result),
                "stop_reason": result.stop_string,
            }
            for index, result in enumerate(results)
        ]
        return compact(
            {**self._identity, "object": "chat.completion", "choices": choices, **self._usage_fields(results)}
        )

    def _message(self, choice: int, result: TurnResult) -> dict[str, Any]:
        calls = [self._tool_call(choice, call) for call in result.calls]
        reasoning = result.reasoning if result.reasoning and self._style.shows_reasoning else None
        message = {"role": "assistant", "content": result.content or (None if calls else ""), "tool_calls": calls}
        legacy = {"function_call": calls[0]["function"]} if calls and self._style.is_legacy else {}
        return message | {"reasoning": reasoning, "reasoning_content": reasoning} | legacy

    def _tool_call(self, choice: int, call: Call) -> dict[str, Any]:
        return tool_call(call, self.call_ids.new(choice), self._style.free_form)

    def _finish_reason(self, result: TurnResult) -> str:
        reason = result.finish_reason
        return "function_call" if self._style.is_legacy and reason == "tool_calls" else reason

    def _call_delta(self, choice: int, sent: _CallsSent, event: CallStart | Call) -> str:
        if isinstance(event, Call) and sent.characters is not None:
            delta, sent.characters = self._arguments_delta(sent, event.arguments[sent.characters :]), None
            return delta
        if isinstance(event, CallStart):
            event, sent.characters = Call(event.name, ""), 0
        call = {"index": sent.count, **self._tool_call(choice, event)}
        # A chunk's schema allows only function calls, and OpenAI's stream helper crashes on any other type.
        if "custom" in call:
            call |= {
                "type": "function",
                "function": {"name": event.name, "arguments": free_form_arguments(event.arguments)},
            }
        sent.count += 1
        return compact({"tool_calls": [call]} | ({"function_call": call["function"]} if self._style.is_legacy else {}))

    def _arguments_delta(self, sent: _CallsSent, text: str) -> str:
        sent.characters = (sent.characters or 0) + len(text)
        function = f'{{"arguments":{quote(text)}}}'
        legacy = f',"function_call":{function}' if self._style.is_legacy else ""
        return f'{{"tool_calls":[{{"index":{sent.count - 1},"function":{function}}}]{legacy}}}'

    def _frame(self, choice: int, delta: str, finish: str = "null", usage_fields: dict[str, Any] | None = None) -> str:
        if self._style.has_running_usage:
            usage_fields = {"usage": self._totals(())} | (usage_fields or {})
        tail = f",{compact(usage_fields)[1:-1]}" if usage_fields else ""
        return f'{self._head}{{"index":{choice},"delta":{delta},"finish_reason":{finish}}}]{tail}}}\n\n'

    def _usage_fields(self, results: Sequence[TurnResult]) -> dict[str, Any]:
        usage = self._totals(results)
        if not self._style.has_token_details:
            return {"usage": usage}
        return {"usage": usage, "timings": self._usage.timings(usage["completion_tokens"])}

    def _totals(self, results: Sequence[TurnResult]) -> dict[str, Any]:
        prompt = self._usage.prompt_tokens
        completion = sum(result.tokens for result in results) if results else self._usage.completion_tokens
        totals: dict[str, Any] = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._usage.cached_tokens},
        }
        if results and self._style.has_token_details:
            totals["completion_tokens_details"] = {"reasoning_tokens": sum(r.reasoning_tokens for r in results)}
        return totals


def tool_call(call: Call, call_id: str, free_form: Collection[str] = ()) -> dict[str, Any]:
    if call.name in free_form:
        return {
            "id": call_id,
            "type": "custom",
            "custom": {"name": call.name, "input": free_form_input(call.arguments)},
        }
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
