"""Writes a reply of /v1/responses."""

import itertools
import json
import time
from collections.abc import Sequence
from typing import Any

from ..harmony.tools import Call
from ..harmony.transcript import Joint, Kind, Text
from ..turn.result import Result, TurnError
from .options import Fields
from .reply import PromptUsage
from .responses_items import Item, call_item, empty_text_item, new_id, text_part
from .responses_options import ResponsesOptions

# The request's fields that a response repeats, each with its default.
ECHOED: Fields = {
    **dict.fromkeys(
        ["model", "instructions", "metadata", "max_output_tokens", "max_tool_calls", "previous_response_id"]
    ),
    **dict.fromkeys(["reasoning", "text", "user", "prompt"]),
    "background": False,
    "parallel_tool_calls": True,
    "service_tier": "auto",
    "store": True,
    "temperature": 1.0,
    "tool_choice": "auto",
    "tools": (),
    "top_logprobs": 0,
    "top_p": 1.0,
    "truncation": "disabled",
}
_STREAMED_FIELD = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}


class ResponsesWriter:
    """A reply that is not streamed is built by the same steps, and its events are thrown away."""

    def __init__(self, fields: Fields, options: ResponsesOptions, prompt: PromptUsage) -> None:
        self.id = str(fields.get("request_id") or new_id("resp"))
        self._options, self._prompt, self._created = options, prompt, int(time.time())
        self._echo = {key: default if fields.get(key) is None else fields[key] for key, default in ECHOED.items()}
        self._sequence = itertools.count()
        self._items: list[Item] = []
        self._open_kind: Kind | None = None
        self._open_text: list[str] = []
        self._last_events = ""
        self._final: dict[str, Any] | None = None

    def opening(self) -> str:
        return self._event("response.created", response=self._response("in_progress", [])) + self.keep_alive()

    def keep_alive(self) -> str:
        return self._event("response.in_progress", response=self._response("in_progress", []))

    def step(self, choice: int, texts: list[Text]) -> str:
        events = ""
        for kind, run in itertools.groupby(texts, key=lambda piece: piece[0]):
            pieces = [text for _, text in run]
            if kind is not self._open_kind and isinstance(pieces[0], Joint):
                del pieces[0]  # a new item needs no newline to set it apart
            if text := "".join(pieces):
                events += self._add_text(kind, text)
        return events

    def closing(self, results: Sequence[Result]) -> str:
        response = self.body(results)
        return self._last_events + self._event(f"response.{response['status']}", response=response)

    def failure(self, error: TurnError) -> str:
        events = self._close_text("incomplete")
        # The specification allows only its own codes here.
        details = {"code": "server_error", "message": f"{error.fault.code}: {error}", "fault": error.fault.code}
        return events + self._event(
            "response.failed", response=self._response("failed", self._items) | {"error": details}
        )

    def body(self, results: Sequence[Result]) -> dict[str, Any]:
        if self._final is None:
            (result,) = results
            if not self._options.rules.streamed:
                self.step(0, result.texts)
            status = "incomplete" if result.truncated else "completed"
            self._last_events = self._close_text(status) + "".join(map(self._add_call, result.calls))
            self._final = self._response(status, self._items) | {"usage": self._usage(result)}
            if result.truncated:
                self._final["incomplete_details"] = {"reason": "max_output_tokens"}
        return self._final

    def _add_text(self, kind: Kind, text: str) -> str:
        events, is_reasoning = "", kind is Kind.REASONING
        if kind is not self._open_kind:
            events = self._close_text("completed") + self._add_item(empty_text_item(is_reasoning=is_reasoning))
            events += self._part_event("response.content_part.added", part=text_part("", is_reasoning=is_reasoning))
            self._open_kind = kind
        self._open_text.append(text)
        return events + self._text_event("delta", delta=text)

    def _close_text(self, status: str) -> str:
        if self._open_kind is None:
            return ""
        part = text_part("".join(self._open_text), is_reasoning=self._open_kind is Kind.REASONING)
        events = self._text_event("done", text=part["text"]) + self._part_event("response.content_part.done", part=part)
        self._open_kind, self._open_text = None, []
        return events + self._finish_item(self._items[-1] | {"content": [part], "status": status})

    def _add_call(self, call: Call) -> str:
        if self._options.rules.offer[call.name].recipient == "python":  # upstream shows the code as reasoning
            return self._add_text(Kind.REASONING, call.arguments) + self._close_text("completed")
        item = call_item(call, self._options.declared)
        if item["type"] not in _STREAMED_FIELD:
            return self._add_item(item | {"status": "in_progress"}) + self._finish_item(item)
        key, event = _STREAMED_FIELD[item["type"]]
        events = self._add_item(item | {key: "", "status": "in_progress"})
        events += self._item_event(f"{event}.delta", delta=item[key])
        events += self._item_event(f"{event}.done", name=item["name"], **{key: item[key]})
        return events + self._finish_item(item)

    def _add_item(self, item: Item) -> str:
        self._items.append(item)
        return self._event("response.output_item.added", output_index=len(self._items) - 1, item=item)

    def _finish_item(self, item: Item) -> str:
        self._items[-1] = item
        return self._event("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _text_event(self, stage: str, **fields: Any) -> str:
        if self._open_kind is Kind.REASONING:
            return self._part_event(f"response.reasoning_text.{stage}", **fields)
        return self._part_event(f"response.output_text.{stage}", logprobs=[], **fields)

    def _part_event(self, kind: str, **fields: Any) -> str:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> str:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        data = json.dumps({"type": kind, "sequence_number": next(self._sequence), **fields}, separators=(",", ":"))
        return f"event: {kind}\ndata: {data}\n\n"

    def _response(self, status: str, output: list[Item]) -> dict[str, Any]:
        state = {"status": status, "output": output, "error": None, "incomplete_details": None, "usage": None}
        return {"id": self.id, "object": "response", "created_at": self._created, **self._echo, **state}

    def _usage(self, result: Result) -> dict[str, Any]:
        return {
            "input_tokens": self._prompt.tokens,
            "input_tokens_details": {"cached_tokens": self._prompt.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": result.tokens,
            "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens},
            "total_tokens": self._prompt.tokens + result.tokens,
        }
