"""`replay` and the guard on /v1/messages."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from support import hosts
from support.commands import harmony
from support.harmony import CITY, RECOVERABLE_CALL
from trtllm_harmony_fix.cli import demo

CAPTURES = [
    *sorted(Path(demo.__file__).with_name("captures").glob("*.json")),
    hosts.TESTS / "stored" / "capture-v1.json",
]
COMMAND = Path(hosts.OURS[0]).with_name("trtllm-harmony")


def asking(text="Anything.", **more):
    tools = [{"name": "get_weather", "input_schema": CITY}]
    return {"model": "m", "max_tokens": 500, "messages": [{"role": "user", "content": text}], "tools": tools} | more


@pytest.mark.slow
def test_replay_plays_each_capture_streamed_and_whole(tmp_path):
    (tmp_path / "requests.json").write_text(json.dumps([asking(model=path.stem) for path in CAPTURES]))
    with subprocess.Popen([COMMAND, "replay", *CAPTURES, "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+/v1", process.stdout.readline())[0]
            results = json.loads(harmony("check", url, "--requests", tmp_path / "requests.json", "--json").stdout)
        finally:
            process.terminate()
    assert len(results["replies"]) == 2 * len(CAPTURES) and all(results["repairs"].values())
    for row in results["replies"]:
        calls = [(call["name"], json.loads(call["arguments"])) for call in row["calls"]]
        assert (row["api"], row["class"], calls) == ("messages", "clean", [("get_weather", {"city": "Rome"})])


@pytest.mark.parametrize("host", ["D", pytest.param("real", marks=[hosts.NEEDS_SOURCE, pytest.mark.slow])])
@pytest.mark.slow
def test_without_its_hook_the_guard_refuses_tools_in_anthropics_shape(host):
    with hosts.serve(host, "--harmony-skip", "messages") as server:
        for stream in (False, True):
            response = server.http.post("/v1/messages?beta=true", json=asking(stream=stream))
            assert (response.status_code, response.json()["type"]) == (400, "error")
            assert response.json()["error"]["code"] == "speculation_fix_missing"
        assert hosts.status(server)["counters"]["guard_rejections"] == 2


@pytest.mark.slow
def test_with_its_hook_the_guard_leaves_it_alone_even_if_chat_is_unfixed():
    with hosts.serve("B", "--harmony-skip", "chat,responses") as server:
        reply = server.http.post("/v1/messages", json=asking(server.script(first=RECOVERABLE_CALL))).json()
        assert (reply["stop_reason"], reply["content"][-1]["input"]) == ("tool_use", {"city": "Rome"})
