import json
import re
import runpy
import socket
import subprocess
from pathlib import Path

import httpx
import openai
import pytest

from support import hosts
from support.commands import harmony
from support.harmony import ROME, tool
from trtllm_harmony_fix.cli import demo

CAPTURES = sorted(Path(demo.__file__).with_name("captures").glob("*.json"))
COMMAND = Path(hosts.OURS[0]).with_name("trtllm-harmony")
MESSAGES = [{"role": "user", "content": "Anything."}]


@pytest.fixture(scope="module")
def client():
    with subprocess.Popen([COMMAND, "replay", *CAPTURES, "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+/v1", process.stdout.readline())[0]
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
                yield client
        finally:
            process.terminate()


def test_each_capture_is_a_model(client):
    assert [model.id for model in client.models.list()] == [path.stem for path in CAPTURES]
    for name in [*(path.stem for path in CAPTURES), "any-other"]:
        with client.chat.completions.stream(model=name, messages=MESSAGES) as stream:
            (call,) = stream.get_final_completion().choices[0].message.tool_calls
        assert (call.function.name, call.function.arguments) == ("get_weather", ROME)
    assert httpx.get(str(client.base_url.join("/harmony/status"))).json()["counters"]["turns"]["resumed"] >= 1


def test_a_requests_own_rules_win(client):
    request = {"model": "rome-recovered", "messages": MESSAGES}
    assert client.chat.completions.create(**request, max_tokens=5).choices[0].finish_reason == "length"
    with pytest.raises(openai.InternalServerError, match="unknown_tool"):
        client.chat.completions.create(**request, tools=[tool("other")])
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        client.chat.completions.create(**request, tool_choice="required")


def test_a_port_in_use_is_a_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = harmony("replay", CAPTURES[0], "--port", taken.getsockname()[1])
    assert result.exit_code == 2 and "Cannot listen" in result.stderr


@pytest.mark.slow
def test_demo_needs_no_vocabulary_and_says_what_it_is(tmp_path):
    done = hosts.run(None, [COMMAND, "demo"], {"TIKTOKEN_ENCODINGS_BASE": str(tmp_path), "http_proxy": "none"})
    assert (done.returncode, done.stderr) == (0, "") and "constructed replay, not a model" in done.stdout
    assert done.stdout.count(f"get_weather {ROME}  finish_reason=tool_calls") == 4
    assert [turn["outcome"] for turn in json.loads(harmony("demo", "--json").stdout)["turns"]] == [
        "recovered",
        "resumed",
    ]


def test_bundled_captures_are_what_their_script_writes():
    written = runpy.run_path(str(hosts.TESTS.parent / "scripts" / "make_demo_captures.py"))["captures"]()
    assert {name: made.to_json() for name, made in written.items()} == {
        p.stem: json.loads(p.read_text()) for p in CAPTURES
    }
