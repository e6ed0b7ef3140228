import json

import pytest

from support import hosts
from support.harmony import RECOVERABLE_CALL, SOUND_CALL, TOOLS

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
RESPONSES = {"model": "m", "input": "Hi"}
RESPONSES_TOOLS = [{"type": "function", **TOOLS[0]["function"]}]


def is_refused(server, path, body):
    response = server.http.post(path, json=body)
    return response.status_code == 400 and response.json()["error"]["code"] == "speculation_fix_missing"


@pytest.mark.parametrize("host", hosts.ALL_HOSTS)
def test_without_hooks_only_requests_with_tools_are_refused(host):
    with hosts.serve(host, "--harmony-skip", "all") as server:
        assert is_refused(server, "/v1/chat/completions", CHAT | {"tools": TOOLS})
        assert is_refused(server, "/v1/chat/completions/", CHAT | {"tools": TOOLS, "stream": True})
        assert is_refused(server, "/v1/responses", RESPONSES | {"tools": RESPONSES_TOOLS})
        assert is_refused(server, "/v1/messages/batches", {"requests": [{"params": {"tools": TOOLS}}]})
        assert server.chat('Say "tools"').content == "Done."
        assert server.http.post("/v1/responses", json=RESPONSES | {"tools": []}).status_code == 200
        assert server.http.post("/v1/chat/completions", content=b"{broken").status_code == 400
        status = hosts.status(server)
        assert {hook["state"] for hook in status["hooks"]} == {"skipped"}
        assert status["guard"]["rejects_tools"] and status["counters"]["guard_rejections"] == 4
        assert "speculation_fix_missing" in server.log()


def test_a_release_that_the_hooks_do_not_fit_is_left_to_the_guard():
    with hosts.serve("D") as server:
        (chat,) = [hook for hook in hosts.status(server)["hooks"] if hook["name"] == "chat"]
        assert (chat["state"], chat["detail"]) == (
            "unfit",
            "OpenAIServer.chat_harmony is missing from tensorrt_llm.serve.openai_server",
        )
        assert is_refused(server, "/v1/chat/completions", CHAT | {"tools": TOOLS})
        assert "Hook chat: unfit" in server.log()


def test_a_route_that_no_hook_covers_is_refused_by_itself():
    with hosts.serve("C") as server:
        assert is_refused(server, "/v1/messages", {"tools": TOOLS})
        assert server.http.post("/v1/messages", json={}).status_code == 200
        assert server.chat(server.script(first=RECOVERABLE_CALL), tools=TOOLS).calls


def test_warn_serves_and_says_so():
    with hosts.serve("B", "--harmony-skip=all", env={"TRTLLM_HARMONY_UNFIXED": "warn"}) as server:
        assert server.chat(server.script(first=SOUND_CALL), tools=TOOLS).calls
        assert "can be lost in silence" in server.log()


@pytest.mark.parametrize("host", hosts.MAIN_HOSTS)
def test_exit_stops_before_the_weights_load(host):
    flags = ("--harmony-skip", "chat", "--harmony-unfixed", "exit")
    with pytest.raises(RuntimeError, match="exit status 1") as raised, hosts.serve(host, *flags):
        pass
    assert "Not starting" in str(raised.value) and "Loading weights" not in str(raised.value)


def test_without_speculation_nothing_is_refused():
    with hosts.serve("B", "--harmony-skip", "all", "--harmony-unfixed", "exit", speculation=False) as server:
        assert server.chat(server.script(first=SOUND_CALL), tools=TOOLS).calls


def test_other_models_are_not_guarded(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3"}))
    with hosts.serve("B", "--harmony-skip", "all", "--harmony-unfixed", "exit", model=tmp_path) as server:
        assert server.chat(server.script(first="Plain text."), tools=TOOLS).content == "Plain text."


def test_launcher_exits_if_even_the_guard_does_not_fit(tmp_path):
    (tmp_path / "tensorrt_llm").mkdir()
    (tmp_path / "tensorrt_llm" / "__init__.py").touch()
    done = hosts.run(None, [*hosts.OURS, "model"], {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 2 and "Not even the guard fits" in done.stderr and "Traceback" not in done.stderr
