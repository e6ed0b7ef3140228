"""Long calls over HTTP. tests/unit/test_long_calls.py covers their logic in depth."""

import json

import pytest

from support import hosts
from support.harmony import THOUGHT, TOOLS, header, tool
from support.responses import FLAT_TOOLS, outline, respond

VALUE = {"city": "".join(f"line {n} 🦩\n" for n in range(40)), "mode": True}
LONG = json.dumps(VALUE, ensure_ascii=False, separators=(",", ":"))
SOUND = f"{THOUGHT}{header()}{LONG}<|call|>"
INTENT = {"reasoning": "Need the weather.", "call": {"name": "get_weather", "arguments": VALUE}}
OUTPUTS = pytest.mark.parametrize(
    "first",
    [SOUND, SOUND.replace("line 30", "line" + "!" * 99), SOUND.replace("line 30", 'line" 30')],
    ids=["sound", "loop", "quote"],
)


def pieces(reply):
    return [
        part for chunk in reply.chunks for choice in chunk["choices"] for part in choice["delta"].get("tool_calls", ())
    ]


@OUTPUTS
def test_on_chat_it_is_one_unbroken_call(server, client, first):
    reply = server.chat(server.script(first=first, **INTENT), tools=TOOLS, stream=True)
    start, *rest = pieces(reply)
    assert (reply.calls, reply.finish) == ([["get_weather", LONG]], "tool_calls") and len(rest) > 5
    assert start["function"]["name"] == "get_weather" and all(part.keys() == {"index", "function"} for part in rest)
    assert [part["function"]["arguments"].count("}") for part in rest] == [0] * (len(rest) - 1) + [1]
    messages = [{"role": "user", "content": server.script(first=first, **INTENT)}]
    with client.chat.completions.stream(model="m", messages=messages, tools=TOOLS) as events:
        assert events.get_final_completion().choices[0].message.tool_calls[0].function.arguments == LONG


@OUTPUTS
def test_on_responses_it_is_one_item(server, first, stream):
    response = respond(server, server.script(first=first, **INTENT), tools=FLAT_TOOLS, stream=stream)
    assert outline(response) == [("reasoning", "Need the weather."), ("get_weather", LONG)]


def test_one_that_is_cut_shows_its_start_and_is_never_a_call(server):
    reply = server.chat(server.script(first=SOUND), tools=TOOLS, stream=True, max_tokens=120)
    assert reply.finish == "length" and LONG[:-1].startswith(reply.calls[0][1])
    assert server.chat(server.script(first=SOUND), tools=TOOLS, max_tokens=120).calls == []
    cut = respond(server, server.script(first=SOUND), tools=FLAT_TOOLS, stream=True, max_output_tokens=120)
    assert cut["status"] == cut["output"][-1]["status"] == "incomplete"
    respond(server, marker := server.script(), previous_response_id=cut["id"])
    assert "line 1" not in server.engine_requests(marker)[0]["prompt"]


def test_a_strict_tools_call_is_sent_whole(server):
    assert len(pieces(server.chat(server.script(first=SOUND), tools=[tool(strict=True)], stream=True))) == 1


@pytest.mark.slow
def test_the_flags_for_holding_calls_and_keeping_loops():
    with hosts.serve("B", "--harmony-hold-arguments", "all", "--harmony-keep-loops") as server:
        assert len(pieces(server.chat(server.script(first=SOUND), tools=TOOLS, stream=True))) == 1
        loop = "Wait, let me check that again. " * 300
        assert server.chat(server.script(first=SOUND.replace("Need", loop), step_seconds=0), tools=TOOLS).calls
        assert hosts.status(server)["counters"]["faults"] == {}
