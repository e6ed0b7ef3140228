"""The requests that `check` sends."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ..serving.rome import ROME_QUESTION, WEATHER_TOOL
from .replies import FoldedReply

Api = Literal["chat", "responses", "messages"]
Body = dict[str, Any]
MAX_TOKENS = 4096  # far more than any scenario needs, so a reply that reaches it is a runaway
CHAIN_TURNS = 5


@dataclass(frozen=True)
class Scenario:
    name: str
    api: Api
    body: Body
    call_due: bool = False
    turns: int = 1  # if over 1, each call gets a result and the conversation goes on
    may_be_cut: bool = False  # reaching the token limit is no fault


def function_tool(name: str, description: str, **properties: Any) -> Body:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "description": description, "parameters": parameters}


_TEXT = {"type": "string"}
_STAY = function_tool("", "", city=_TEXT, nights={"type": "integer"})["parameters"]
_SAVE = function_tool("save_file", "Save text to a file.", path=_TEXT, text=_TEXT)
_SUBJECTS = ("invoice", "ticket", "order", "branch", "issue", "contact", "booking", "parcel", "report", "note")
_OTHER_TOOLS = [
    function_tool(f"{verb}_{noun}", f"{verb.title()} one {noun} by its id.", id=_TEXT)
    for verb in ("read", "update", "delete", "archive")
    for noun in _SUBJECTS
]
_LONG_SYSTEM = "You are a careful assistant. Always use a tool for live data.\n" + "\n".join(
    f"Rule {number}: when a {_SUBJECTS[number % 10]} is over {number * 3} days old, say so before you act on it."
    for number in range(1, 181)
)
_PLACE = {"name": "place", "strict": True, "schema": _STAY | {"additionalProperties": False}}


def battery() -> Iterator[Scenario]:
    weather = [WEATHER_TOOL]
    trip = function_tool("plan_trip", "Store a trip.", title=_TEXT, stops={"type": "array", "items": _STAY})
    yield from _on_each_api("rome", ROME_QUESTION, weather, call_due=True)
    yield from _on_each_api(
        "no-arguments", "What time is it now?", [function_tool("get_time", "Get the time.")], call_due=True
    )
    yield from _on_each_api(
        "nested-arguments", "Store my trip Spring: 2 nights in Rome, 3 in Bari.", [trip], call_due=True
    )
    yield from _on_each_api(
        "long-arguments", "Save a 300-word story about a lighthouse to story.txt.", [_SAVE], call_due=True
    )
    yield from _on_each_api(
        "non-ascii-arguments", "Save exactly this to menu.txt: 東京 crème Ελλάδα 🦩", [_SAVE], call_due=True
    )
    yield from _on_each_api("many-tools", ROME_QUESTION, [*weather, *_OTHER_TOOLS], call_due=True)
    yield from _on_each_api("long-system-prompt", ROME_QUESTION, weather, system=_LONG_SYSTEM, call_due=True)
    yield from _on_each_api("no-tool-needed", "What is 17 plus 25?", weather)
    chain = "Look up the weather in Rome, then in Oslo, then in Lima, and tell me which is warmest."
    yield from _on_each_api("chain", chain, weather, call_due=True, turns=CHAIN_TURNS)
    # With a tool on offer, as agents send it: JSON that resembles a call's arguments is the hard case.
    yield from _on_each_api("structured-output", "Put as JSON: three nights in Rome.", weather, answer_format=_PLACE)
    yield from _on_each_api("thinking-budget", "How many primes lie between 100 and 200?", [], budget=32)


def _on_each_api(
    name: str,
    question: str,
    tools: list[Body],
    *,
    system: str | None = None,
    answer_format: Body | None = None,
    call_due: bool = False,
    turns: int = 1,
    budget: int | None = None,
) -> Iterator[Scenario]:
    user = {"role": "user", "content": question}
    chat = {
        "messages": [{"role": "system", "content": system}, user] if system else [user],
        "tools": [{"type": "function", "function": tool} for tool in tools],
        "response_format": answer_format and {"type": "json_schema", "json_schema": answer_format},
        "max_tokens": MAX_TOKENS,
        "thinking_token_budget": budget,
    }
    responses = {
        "input": [user],
        "instructions": system,
        "tools": [{"type": "function", "strict": False, **tool} for tool in tools],
        "text": answer_format and {"format": {"type": "json_schema", **answer_format}},
        "max_output_tokens": MAX_TOKENS,
        "thinking_token_budget": budget,
    }
    messages = {
        "messages": [user],
        "system": system,
        "tools": [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in tools
        ],
        "output_config": answer_format and {"format": {"type": "json_schema", "schema": answer_format["schema"]}},
        "max_tokens": MAX_TOKENS,
        "thinking": budget and {"type": "enabled", "budget_tokens": budget},
    }
    yield Scenario(name, "chat", _without_empty(chat), call_due, turns)
    yield Scenario(name, "responses", _without_empty(responses) | {"store": False}, call_due, turns)
    yield Scenario(name, "messages", _without_empty(messages), call_due, turns)


def _without_empty(body: Body) -> Body:
    return {key: value for key, value in body.items() if value}


def with_results(api: Api, body: Body, reply: FoldedReply) -> Body:
    """The next request of a conversation: `body`, followed by the reply's calls and a made-up result for each."""
    said: list[Body] = []
    results: list[Body] = []  # on Messages, the results follow all the calls
    reasoning = reply.reasoning
    for number, call in enumerate(reply.calls):
        call_id, arguments = call["id"] or f"call_{number}", call.get("arguments", "{}")
        function = {"name": call["name"], "arguments": arguments}
        result = f'{{"celsius": {10 + len(arguments) % 17}}}'
        if api == "chat":
            made = {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": call_id, "type": "function", "function": function}],
            }
            said += [made | ({"reasoning": reasoning} if reasoning and not number else {})]
            said += [{"role": "tool", "tool_call_id": call_id, "content": result}]
        elif api == "messages":
            said += [{"type": "tool_use", "id": call_id, "name": call["name"], "input": json.loads(arguments)}]
            results += [{"type": "tool_result", "tool_use_id": call_id, "content": result}]
        else:
            said += [{"type": "function_call", "call_id": call_id, **function}]
            said += [{"type": "function_call_output", "call_id": call_id, "output": result}]
    if api == "messages":
        thinking = [{"type": "thinking", "thinking": reasoning, "signature": reply.signature}] if reasoning else []
        said = [{"role": "assistant", "content": thinking + said}, {"role": "user", "content": results}]
    key = "input" if api == "responses" else "messages"
    return body | {key: [*body[key], *said]}
