"""Several wrong tokens at once, on every route. tests/unit/test_spoilt_tokens.py searches further, with no server."""

import json
import random

import pytest

from cpu_rig import model
from support import messages, responses
from support.harmony import ROME, TOOLS, header
from support.mutations import MEANT, SPOILT_TOOLS, spoil, what_is_wrong

FUNCTIONS = [tool["function"] for tool in SPOILT_TOOLS]


def on_chat(server, marker, stream):
    reply = server.chat(marker, tools=SPOILT_TOOLS, stream=stream)
    return [(name, json.loads(arguments)) for name, arguments in reply.calls], reply.content


def on_responses(server, marker, stream):
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    items = responses.outline(responses.respond(server, marker, tools=tools, stream=stream))
    calls = [(name, json.loads(text)) for name, text in items if name not in ("reasoning", "message")]
    return calls, "".join(text for name, text in items if name == "message")


def on_messages(server, marker, stream):
    tools = [{"name": function["name"], "input_schema": function["parameters"]} for function in FUNCTIONS]
    blocks = messages.outline(messages.ask(server, marker, tools=tools, stream=stream))
    calls = [(name, value) for name, value in blocks if name not in ("thinking", "text")]
    return calls, "".join(text for name, text in blocks if name == "text")


@pytest.mark.parametrize("count", [2, 3])
def test_every_route_gives_the_same_reply_with_no_invented_call_and_no_header(server, count):
    chance = random.Random(count)
    for meant in MEANT * 4:
        tokens, accepted = spoil(meant, count, chance), [chance.randint(0, 5) for _ in range(3)]
        replies = [
            ask(server, server.script(first=tokens, accepted=accepted, step_seconds=0, **meant.script), stream)
            for ask in (on_chat, on_responses, on_messages)
            for stream in (False, True)
        ]
        words = [(calls, "".join(content.split())) for calls, content in replies]
        assert words == words[:1] * 6, model.ENCODING.decode(tokens)
        assert not what_is_wrong(tokens, meant, *replies[0]), model.ENCODING.decode(tokens)


def test_the_error_names_a_tool_that_was_not_offered_and_the_log_does_not(server, stream):
    output = f"{header('secret_radar')}{ROME}<|call|>"
    reply = server.chat(server.script(first=output, then=[output]), tools=TOOLS, stream=stream)
    assert "secret_radar" in str(reply.error) and "secret_radar" not in server.log()
