"""Real SDKs, set up by `connect`, finish a tool loop while the scripted model damages its calls."""

import itertools
import json
import sys

import pytest

from support.agents import (
    ANSWER,
    DRIVERS,
    LONG_TEXT,
    NEEDS_CLIENTS,
    NODE,
    PYTHON,
    QUIET,
    assert_each_extends_the_last,
    damaged_loop,
    step_prompts,
)
from support.conversations import loop_script, plan
from support.harmony import header

CITIES = ["Rome", "Oslo", LONG_TEXT]
BOTH = ("chat", "responses")
APIS = {"openai": BOTH, "openai-agents": BOTH, "langchain": BOTH, "pydantic-ai": BOTH}
APIS |= {"anthropic": ["messages"], "litellm": ["chat"], "ai-sdk": [*BOTH, "stateless", "compatible"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "client"),
    [
        pytest.param([sys.executable, DRIVERS / "drive.py"], "openai", id="openai2"),
        *(pytest.param(NODE if name == "ai-sdk" else PYTHON, name, id=name, marks=NEEDS_CLIENTS) for name in APIS),
    ],
)
def test_sdk(server, desk, command, client):
    """One process runs all of a client's loops, since importing it takes longer than they do."""
    desk.connect(client)
    desk.env |= QUIET
    report = json.dumps({"skies": [{"in_words": ANSWER}]})
    ending = {"last": f"{header('final_result')}{report}<|return|>"} if client == "pydantic-ai" else {}
    calls = [("get_weather", {"city": city}) for city in CITIES]
    runs = [
        (f"{client}-{api}", damaged_loop(server, *calls, **ending), streamed)
        for api in APIS[client]
        for streamed in (False, True)
    ]
    printed = desk.run(*command, json.dumps(runs))
    assert [json.loads(line) for line in printed.splitlines()] == [{"answer": ANSWER, "calls": CITIES}] * len(runs)
    for _, marker, _ in runs:
        *_, history = prompts = step_prompts(server, marker)
        assert history.index('"Rome"') < history.index("Forecast 1") < history.index('"Oslo"')
        assert not ending or "in_words: string" in history
        assert_each_extends_the_last(prompts)


@pytest.mark.slow
@NEEDS_CLIENTS
def test_langchain_keeps_its_plan_through_fifteen_steps(server, desk):
    """On chat it sends no reasoning back, and writes the arguments again with other spacing."""
    desk.connect("langchain")
    desk.env |= QUIET
    runs = [("langchain-chat", loop_script(server, 15), streamed) for streamed in (False, True)]
    ends = [json.loads(line) for line in desk.run(*PYTHON, json.dumps(runs)).splitlines()]
    assert ends == [{"answer": ANSWER, "calls": [f"City {step}" for step in range(15)]}] * 2
    for _, marker, _ in runs:
        requests = server.engine_requests(marker)
        assert len(requests) == 16
        for steps, (earlier, later) in enumerate(itertools.pairwise(requests), 1):
            assert later["prompt"].startswith(earlier["prompt"])
            assert all(plan(step) in later["prompt"] for step in range(steps))
            assert later["cached_tokens"] == len(earlier["prompt_tokens"]) + earlier["generated"] - 1
