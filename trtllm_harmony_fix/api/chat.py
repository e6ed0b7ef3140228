"""Writes a reply of /v1/chat/completions."""

import json
import time
import uuid
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quote  # ASCII, since some clients split lines at U+2028
from typing import Any

from ..harmony.tools import Call
from ..harmony.transcript import Kind, Text
from ..turn.result import Result, TurnError
from ..turn.runner import Turn
from .errors import error_body
from .options import Fields, get
from .reply import PromptUsage

_DONE = "data: [DONE]\n\n"


class ChatWriter:
    def __init__(self, fields: Fields, turns: Sequence[Turn], prompt: PromptUsage) -> None:
        self.id = f"chatcmpl-{uuid.uuid4().hex}"
        self._turns, self._prompt = turns, prompt
        self._stream_options = get(fields, "stream_options", dict)
        self._continuous_usage = bool(self._stream_options and self._stream_options.get("continuous_usage_stats"))
        self._identity = {"id": self.id, "created": int(time.time()), "model": fields.get("model")}
        self._head = f'data: {_compact(self._identity)[:-1]},"object":"chat.completion.chunk","choices":['
        self._has_role: set[int] = set()

    def opening(self) -> str:
        return ""  # the role waits for the first token, which is what load generators time

    def step(self, choice: int, texts: list[Text]) -> str:
        frames = "" if choice in self._has_role else self._role(choice)
        for is_reasoning, text in _merged(texts):
            text = quote(text)
            delta = f'{{"reasoning":{text},"reasoning_content":{text}}}' if is_reasoning else f'{{"content":{text}}}'
            frames += self._frame(choice, delta)
        return frames

    def keep_alive(self) -> str:
        return self.step(0, []) + self._frame(0, "{}")

    def closing(self, results: Sequence[Result]) -> str:
        frames = []
        for choice, result in enumerate(results):
            frames.append(self.step(choice, []))
            for index, call in enumerate(result.calls):
                frames.append(self._frame(choice, _compact({"tool_calls": [{"index": index, **tool_call(call)}]})))
            ending = f'"{result.finish_reason}"'
            if result.stop_string is not None:
                ending += f',"stop_reason":{quote(result.stop_string)}'
            # TensorRT-LLM sends usage unasked; a chunk with no choices would break a client that does not expect it.
            unasked = self._stream_options is None and result is results[-1]
            frames.append(self._frame(choice, "{}", ending, self._usage(results) if unasked else None))
        if self._stream_options is not None and self._stream_options.get("include_usage", True):
            frames.append(f'{self._head}],"usage":{_compact(self._usage(results))}}}\n\n')
        return "".join(frames) + _DONE

    def failure(self, error: TurnError) -> str:
        return f"data: {_compact(error_body(error))}\n\n{_DONE}"

    def body(self, results: Sequence[Result]) -> dict[str, Any]:
        choices = [
            {
                "index": index,
                "message": {
                    "role": "assistant",
                    "content": result.content or (None if result.calls else ""),
                    "reasoning": result.reasoning or None,
                    "reasoning_content": result.reasoning or None,
                    "tool_calls": [tool_call(call) for call in result.calls],
                },
                "logprobs": None,
                "finish_reason": result.finish_reason,
                "stop_reason": result.stop_string,
            }
            for index, result in enumerate(results)
        ]
        return {**self._identity, "object": "chat.completion", "choices": choices, "usage": self._usage(results)}

    def _role(self, choice: int) -> str:
        self._has_role.add(choice)
        return self._frame(choice, '{"role":"assistant"}')

    def _frame(self, choice: int, delta: str, finish: str = "null", usage: dict[str, Any] | None = None) -> str:
        if self._continuous_usage:
            usage = self._usage(())
        tail = f',"usage":{_compact(usage)}' if usage else ""
        return f'{self._head}{{"index":{choice},"delta":{delta},"finish_reason":{finish}}}]{tail}}}\n\n'

    def _usage(self, results: Sequence[Result]) -> dict[str, Any]:
        completion = sum(turn.tokens for turn in self._turns)
        usage = {
            "prompt_tokens": self._prompt.tokens,
            "completion_tokens": completion,
            "total_tokens": self._prompt.tokens + completion,
            "prompt_tokens_details": {"cached_tokens": self._prompt.cached_tokens},
        }
        if results:
            usage["completion_tokens_details"] = {"reasoning_tokens": sum(r.reasoning_tokens for r in results)}
        return usage


def _merged(texts: list[Text]) -> list[tuple[bool, str]]:
    """One delta for each run of reasoning or of content."""
    runs: list[tuple[bool, str]] = []
    for kind, text in texts:
        is_reasoning = kind is Kind.REASONING
        if runs and runs[-1][0] is is_reasoning:
            text = runs.pop()[1] + text
        runs.append((is_reasoning, text))
    return runs


def tool_call(call: Call) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
