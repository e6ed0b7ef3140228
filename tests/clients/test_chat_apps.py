"""aider and Open WebUI, unmodified and set up by `connect`."""

import os
import socket
import subprocess
import sys
import time

import httpx
import pytest

from support import hosts
from support.agents import ANSWER, assert_each_extends_the_last, thought
from support.harmony import FINAL, header
from support.needs import needs

pytestmark = pytest.mark.slow
AIDER = hosts.TESTS.parent / ".venv-aider" / "bin" / "aider"
OPEN_WEBUI = os.environ.get("OPEN_WEBUI")


@needs(paths=[AIDER])
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="aider does not install on this Python")
def test_aider_edits_a_file_at_the_effort_that_it_was_given(server, desk):
    desk.connect("aider")
    desk.env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    (prices := desk.home / ".aider/caches/model_prices_and_context_window.json").parent.mkdir(parents=True)
    prices.write_text('{"other": {}}')  # or it would download them
    (note := desk.work / "note.txt").write_text("The sky is green.\n")
    edit = "note.txt\n```\n<<<<<<< SEARCH\nThe sky is green.\n=======\nThe sky is blue.\n>>>>>>> REPLACE\n```"
    marker = server.script(first=f"{thought(0)}<|channel|>final {edit}<|return|>")
    quiet = ["--no-git", "--no-check-update", "--no-analytics", "--no-show-release-notes"]
    printed = desk.run(AIDER, *quiet, "--reasoning-effort=high", f"--message={marker}", note.name)
    assert note.read_text() == "The sky is blue.\n" and "Warning for" not in printed
    assert "Reasoning: high" in server.engine_requests(marker)[0]["prompt"]


@pytest.fixture
def open_webui(desk):
    desk.connect("open-webui")
    desk.env |= {
        "DATA_DIR": str(desk.home),
        "WEBUI_AUTH": "false",
        "OFFLINE_MODE": "true",
        "ENABLE_OLLAMA_API": "false",
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["bash", "-c", f'{desk.exports}exec "$0" serve --host 127.0.0.1 --port {port}', OPEN_WEBUI]
    transport = httpx.HTTPTransport(retries=10)  # with growing pauses, while it starts
    with (
        subprocess.Popen(command, env=desk.env, cwd=desk.work) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api", transport=transport, timeout=60) as api,
    ):
        try:
            token = api.post("/v1/auths/signin", json={"email": "", "password": ""}).json()["token"]
            api.headers["authorization"] = f"Bearer {token}"
            yield api
        finally:
            process.terminate()


@pytest.mark.skipif(not OPEN_WEBUI, reason="needs OPEN_WEBUI, the path of an `open-webui` command (it takes 7 GB)")
def test_open_webui_runs_its_own_tools_and_the_model_keeps_its_plan(server, open_webui):
    call = header("get_current_timestamp").removesuffix("<|message|>") + "{}<|call|>"
    turns = [{"first": thought(step) + call} for step in range(3)]
    marker = server.script(turns=[*turns, {"first": f"{FINAL}{ANSWER}<|return|>"}])
    model = open_webui.get("/config").json()["default_models"]
    assert model in [listed["id"] for listed in open_webui.get("/models").json()["data"]]
    question = {"id": "question", "role": "user", "content": marker}
    request = {"model": model, "stream": True, "messages": [question], "user_message": question}
    as_its_page_sends = {"id": "answer", "parent_id": None, "session_id": "page"}
    chat = open_webui.post("/chat/completions", json=request | as_its_page_sends).json()["chat_id"]
    for _ in range(120):
        answer = open_webui.get(f"/v1/chats/{chat}").json()["chat"]["history"]["messages"]["answer"]
        if answer.get("done"):
            break
        time.sleep(0.5)
    assert ANSWER in str(answer) and "current_iso" in str(answer)
    prompts = [entry["prompt"] for entry in server.engine_requests(marker) if entry["max_tokens"] != 1]
    assert len(prompts) == 4
    assert_each_extends_the_last(prompts)
