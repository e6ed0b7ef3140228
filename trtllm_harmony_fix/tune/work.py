"""The requests of one round: an agent's tool loops, or the user's own."""

import dataclasses
import json
import math
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..check.battery import Body, Scenario, function_tool
from ..check.run import CheckJob

MAX_TOKENS = 1200
# The agent reads real code, since a draft model finds repeated filler far too easy. Sizes are in characters.
_FILES_READ = {
    "short": {"textwrap.py": 3_000},
    "medium": {"configparser.py": 34_000},
    "long": {"argparse.py": 70_000, "difflib.py": 64_000},
}
_TEXT = {"type": "string"}
_TOOLS = [
    function_tool("read_file", "Read a file of the project.", path=_TEXT),
    function_tool("write_file", "Create a file, or replace what it holds.", path=_TEXT, text=_TEXT),
    function_tool("run", "Run a shell command in the project.", command=_TEXT),
]
_SYSTEM = "You are a coding agent in a Python project. Do what the user asks, and use the tools where they help."
_WRITE_TESTS = "Read {files}, then save about 50 lines of pytest tests for what you read to test_it.py."
_SHOW_CODE = "Stop there. With no tool, show me a 40-line command-line program that uses this code. Give only the code."
_EXPLAIN = "Stop there. With no tool and no code, explain in about 300 words how this code works and where it is weak."


def jobs_of_round(number: int, own_requests: Sequence[Scenario], concurrency: int) -> list[CheckJob]:
    """The requests of one round. Every trial gets the same prompts in this round, and no two rounds share a prefix."""
    if own_requests:
        return [
            CheckJob([_tagged(request, f"Session {number}.{copy}.")], stream=True)
            for copy in range(math.ceil(concurrency / len(own_requests)))
            for request in own_requests
        ]
    return [
        CheckJob([_tagged(request, f"Session {number}.{copy}, {size}.") for request in _tool_loop(size)], stream=True)
        for copy in range(concurrency)
        for size in _FILES_READ
    ]


def _tool_loop(size: str) -> Iterator[Scenario]:
    """Three requests of one tool loop, each with a longer history than the last.

    The history is fixed in advance, so that a server's replies cannot change the work that it is given.
    """
    files = _FILES_READ[size]
    history = [{"role": "user", "content": _WRITE_TESTS.format(files=" and ".join(files))}]
    for name, characters in files.items():
        code = Path(sysconfig.get_path("stdlib"), name).read_text(encoding="utf-8")[:characters]
        history += _step(len(history), f"I should read {name}.", "read_file", {"path": name}, code)
    yield _request(f"{size} context, long call", history)
    history += _step(len(history), "Is pytest installed?", "run", {"command": "pytest --version"}, "pytest 8.3.4")
    yield _request(f"{size} context, code", [*history, {"role": "user", "content": _SHOW_CODE}])
    history += _step(len(history), "Is anything changed?", "run", {"command": "git status -s"}, "?? notes.txt")
    yield _request(f"{size} context, prose", [*history, {"role": "user", "content": _EXPLAIN}])


def _step(number: int, reasoning: str, tool: str, arguments: Body, result: str) -> list[Body]:
    function = {"name": tool, "arguments": json.dumps(arguments)}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": None, "reasoning": reasoning, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    ]


def _request(name: str, history: list[Body]) -> Scenario:
    body = {
        "messages": [{"role": "system", "content": _SYSTEM}, *history],
        "tools": [{"type": "function", "function": tool} for tool in _TOOLS],
        "temperature": 0,  # many releases ignore any other under speculation, so the starts would not be alike
        "max_tokens": MAX_TOKENS,
    }
    return Scenario(name, "chat", body, may_be_cut=True)


def _tagged(request: Scenario, tag: str) -> Scenario:
    """Puts `tag` first in the request's prompt, so that requests with other tags cannot reuse its cached prefix."""
    key = {"chat": "messages", "responses": "instructions", "messages": "system"}[request.api]
    given = request.body.get(key)
    tagged: object = f"{tag}\n{given or ''}"
    if isinstance(given, list):
        tagged = [{"role": "system", "content": tag} if key == "messages" else {"type": "text", "text": tag}, *given]
    return dataclasses.replace(request, body=request.body | {key: tagged})
