"""Writes a reply of /v1/responses, and stores it."""

import itertools
import time
from collections.abc import Mapping, Sequence
from json.encoder import encode_basestring_ascii as quote
from typing import Any, NamedTuple

from ..harmony.events import CallStart, Kind
from ..harmony.tools import Call, Tool
from ..turn.result import TurnError, TurnResult
from .blocks import BlockWriter
from .body import compact
from .call_ids import CallIds
from .errors import Failure, openai_error
from .reasoning import ReasoningDisplay, packed
from .request import Usage, new_id
from .responses_items import entries_of
from .store import Link, Store
from .tools import TOOL_SEARCH, Declared, free_form_input, parsed_arguments

Item = dict[str, Any]


class ResponsesStyle(NamedTuple):
    id: str
    echo: Mapping[str, Any]
    declared: Mapping[str, Declared]
    has_summary: bool  # reasoning streams as the summary, which is all that some clients show
    packs_reasoning: bool
    reasoning: ReasoningDisplay
    store: Store | None
    input: Link


class _TextEvents(NamedTuple):
    """How an item's text is streamed."""

    event: str
    field: str  # the field that holds the whole text in the `.done` event
    extra: dict[str, Any]
    part_event: str | None = None
    part: Mapping[str, Any] = {}


_REASONING = _TextEvents("reasoning_text", "text", {"content_index": 0}, "content_part", {"type": "reasoning_text"})
_SUMMARY = _TextEvents(
    "reasoning_summary_text", "text", {"summary_index": 0}, "reasoning_summary_part", {"type": "summary_text"}
)
_TEXT = _TextEvents(
    "output_text",
    "text",
    {"content_index": 0, "logprobs": []},
    "content_part",
    {"type": "output_text", "annotations": [], "logprobs": []},
)
_ARGUMENTS = _TextEvents("function_call_arguments", "arguments", {})
_FREE_FORM = _TextEvents("custom_tool_call_input", "input", {})
_SEARCH = _TextEvents("", "arguments", {})  # a tool search's arguments are an object, and no event streams them
_PHASES = {Kind.PREAMBLE: "commentary", Kind.ANSWER: "final_answer"}


class ResponsesWriter(BlockWriter):
    def __init__(self, style: ResponsesStyle, usage: Usage) -> None:
        super().__init__(style.reasoning)
        self.id, self.call_ids = style.id, CallIds()
        self._style, self._usage, self._created = style, usage, int(time.time())
        self._sequence = itertools.count()
        self._items: list[Item] = []
        self._text_events = _TEXT
        self._delta_fields = ""

    def opening(self) -> str:
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def keep_alive(self) -> str:
        return self._event("in_progress", response=self._response("in_progress"))

    def closing(self, results: Sequence[TurnResult]) -> str:
        frames = self.write(0, results[0].last_events) + self._end_turn(results[0])
        response = self._final(results[0])
        return frames + self._event(response["status"], response=response)

    def failure(self, error: Failure) -> str:
        frames, details = self._end(is_whole=False), openai_error(error)["error"]
        # The API allows only a few error codes, so ours goes in `fault` and in the message. `context_length_exceeded`
        # is kept as the code, because agents act on it.
        fault = details["code"]
        code = "server_error" if isinstance(error, TurnError) else "invalid_prompt"
        code = fault if fault == "context_length_exceeded" else code
        message = details["message"] if code == fault else f"{fault}: {details['message']}"
        failed = self._response("failed", output=self._items, error={"code": code, "message": message, "fault": fault})
        return frames + self._event("failed", response=failed)

    def body(self, results: Sequence[TurnResult]) -> str:
        self.write(0, results[0].events)
        self._end_turn(results[0])
        return compact(self._final(results[0]))

    def _end_turn(self, result: TurnResult) -> str:
        # A preamble that nothing follows was really the answer.
        if self._kind is Kind.PREAMBLE and result.finish_reason == "stop":
            self._items[-1]["phase"] = _PHASES[Kind.ANSWER]
        return self._end(is_whole=not result.truncated)

    def _call(self, event: CallStart | Call) -> str:
        declared = self._style.declared.get(event.name)
        if isinstance(event, Call) and declared and declared.tool.takes_text:
            event = Call(event.name, free_form_input(event.arguments))
        return super()._call(event)

    def _open(self, kind: Kind, tool: str) -> str:
        item: Item
        if kind is Kind.CALL:
            # A replayed capture may call a tool that this request does not declare.
            declared = self._style.declared.get(tool) or Declared(Tool(tool), tool)
            item, self._text_events = _call_item(declared, self.call_ids.new())
        elif kind is Kind.REASONING:
            self._text_events = _SUMMARY if self._style.has_summary else _REASONING
            item = {"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}
        else:
            self._text_events = _TEXT
            item = {"id": new_id("msg_"), "type": "message", "role": "assistant", "content": [], "phase": _PHASES[kind]}
        frames = self._add_item(item)
        self._delta_fields = compact(self._place() | self._text_events.extra)[1:-1]
        return frames if self._is_packing else frames + self._part_event("added", "")

    def _delta(self, text: str) -> str:
        if self._text_events is _SEARCH:
            return ""
        kind = f"response.{self._text_events.event}.delta"
        fields = f'"sequence_number":{next(self._sequence)},{self._delta_fields},"delta":{quote(text)}'
        return f'event: {kind}\ndata: {{"type":"{kind}",{fields}}}\n\n'

    def _close(self, text: str, *, is_whole: bool) -> str:
        stream, item = self._text_events, self._items[-1]
        status = {"status": "completed" if is_whole else "incomplete"}
        if self._is_packing:
            return self._finish_item({"encrypted_content": packed(text)} | status)
        if stream is _SEARCH:
            return self._finish_item({"arguments": parsed_arguments(text)} | status)
        done = self._place() | stream.extra | {stream.field: text} | ({"name": item["name"]} if "name" in item else {})
        whole: Item = {stream.field: text}
        if self._kind is Kind.REASONING:
            whole = {"content": [{**_REASONING.part, "text": text}]}
            whole |= {"summary": [{**_SUMMARY.part, "text": text}]} if self._style.has_summary else {}
            whole |= {"encrypted_content": packed(text)} if self._style.packs_reasoning else {}
        elif stream is _TEXT:
            whole = {"content": [{**_TEXT.part, "text": text}]}
        frames = self._event(f"{stream.event}.done", **done) + self._part_event("done", text)
        return frames + self._finish_item(whole | status)

    def _place(self) -> dict[str, Any]:
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}

    def _part_event(self, stage: str, text: str) -> str:
        stream = self._text_events
        if not stream.part_event:
            return ""
        index = {name: value for name, value in stream.extra.items() if name.endswith("_index")}
        return self._event(f"{stream.part_event}.{stage}", **self._place(), **index, part={**stream.part, "text": text})

    def _add_item(self, item: Item) -> str:
        self._items.append(item | {"status": "in_progress"})
        return self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _finish_item(self, changes: Item) -> str:
        self._items[-1] |= changes
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _event(self, name: str, /, **fields: Any) -> str:
        data = compact({"type": f"response.{name}", "sequence_number": next(self._sequence), **fields})
        return f"event: response.{name}\ndata: {data}\n\n"

    def _response(self, status: str, **state: Any) -> dict[str, Any]:
        identity = {"id": self.id, "object": "response", "created_at": self._created, "status": status}
        unset = dict.fromkeys(["completed_at", "error", "incomplete_details", "usage"])
        in_force = {name: value for name, value in self._usage.values_in_force.items() if name in self._style.echo}
        return {**identity, **self._style.echo, **in_force, **unset, "output": [], **state}

    def _final(self, result: TurnResult) -> dict[str, Any]:
        prompt = self._usage.prompt_tokens
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self._usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": result.tokens,
            "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens},
            "total_tokens": prompt + result.tokens,
        }
        response = self._response("completed", output=self._items, usage=usage, completed_at=int(time.time()))
        if result.truncated:
            cut = {"reason": "max_output_tokens"}
            response |= {"status": "incomplete", "incomplete_details": cut, "completed_at": None}
        if store := self._style.store:
            # An unfinished call is stored with no entries, so that a later prompt never shows it to the model.
            items = {
                item["id"]: () if "call_id" in item and item["status"] != "completed" else entries_of(item, "", None)
                for item in self._items
            }
            link = Link(self._style.input, [entry for entries in items.values() for entry in entries])
            response["store"] = store.put(self.id, compact(response), link, items)
        return response


def _call_item(declared: Declared, call_id: str) -> tuple[Item, _TextEvents]:
    item: Item = {"call_id": call_id}
    if declared.type == TOOL_SEARCH:
        return item | {
            "id": new_id("tsc_"),
            "type": "tool_search_call",
            "execution": "client",
            "arguments": {},
        }, _SEARCH
    item |= {"name": declared.name} | ({"namespace": declared.namespace} if declared.namespace else {})
    if declared.type == "custom":
        return item | {"id": new_id("ctc_"), "type": "custom_tool_call", "input": ""}, _FREE_FORM
    return item | {"id": new_id("fc_"), "type": "function_call", "arguments": ""}, _ARGUMENTS
