"""The engine takes longer to read a prompt than the server stays silent."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.agents import ANSWER, DRIVERS, NEEDS_CLIENTS, NODE, PYTHON, QUIET, events
from support.harmony import FINAL, header

pytestmark = pytest.mark.slow
SLOW_PREFILL = {"prefill_steps": 40, "step_seconds": 0.3}  # 12 seconds
ON_CHAT = [
    ([sys.executable, DRIVERS / "drive.py"], "openai", "openai-chat"),
    *((PYTHON, name, f"{name}-chat") for name in ("openai", "openai-agents", "langchain", "litellm", "pydantic-ai")),
    (PYTHON, "langchain", "langchain-async"),
    (NODE, "ai-sdk", "ai-sdk-chat"),
    (NODE, "ai-sdk", "ai-sdk-compatible"),
]


def slow_answer(server, client=""):
    report = json.dumps({"skies": [{"in_words": ANSWER}]})
    said = f"{header('final_result')}{report}<|call|>" if client == "pydantic-ai" else f"{FINAL}{ANSWER}<|return|>"
    return server.script(first=said, **SLOW_PREFILL) + "Well? " * 50  # each slow step needs a token that is not cached


def test_on_chat_nothing_before_the_first_token_can_be_taken_for_one(server):
    """The stream is read as NVIDIA's benchmark reads it: each line is empty, or JSON."""
    body = {"messages": [{"role": "user", "content": slow_answer(server)}], "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = list(response.iter_lines())
    *chunks, _ = (json.loads(line.removeprefix("data: ")) for line in lines if line and line != "data: [DONE]")
    assert lines[0] == "" and all(chunk["choices"][0]["delta"] for chunk in chunks)


@NEEDS_CLIENTS
@pytest.mark.parametrize("server", ["B"], indirect=True)
def test_every_sdk_on_chat_waits(server, new_desk):
    """They all wait at once. On the rig, `prefill_steps` would let one reuse a prefix that another has yet to read."""
    with ThreadPoolExecutor(len(ON_CHAT)) as pool:
        ends = {}
        for number, (command, client, run) in enumerate(ON_CHAT):
            (desk := new_desk()).connect(client)
            desk.env |= QUIET | {"LANGCHAIN_OPENAI_STREAM_CHUNK_TIMEOUT_S": "5"}  # in place of its default, 120
            ends[number, run] = pool.submit(desk.run, *command, json.dumps([(run, slow_answer(server, client), True)]))
    assert {name: events(end.result())[0]["answer"] for name, end in ends.items()} == dict.fromkeys(ends, ANSWER)


@NEEDS_CLIENTS
@pytest.mark.parametrize("agent", ["claude", "opencode"])  # test_codex has a silence of its own
def test_an_agent_waits(server, desk, agent, request):
    marker = server.script(turns=[{"first": f"{FINAL}{ANSWER}<|return|>", **SLOW_PREFILL}])
    assert ANSWER in desk.run(*request.getfixturevalue(agent), input=marker)
    assert sum("namespace functions {" in asked["prompt"] for asked in server.engine_requests(marker)) == 1
